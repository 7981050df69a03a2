//! An engine whose budget has been settled, and whose weights have not been touched.
//!
//! Whatever can be refused is refused at this stage, before a download of gigabytes.

use std::path::Path;

use ganglion_flash::{Backend, Flash, Options};
use ganglion_model::Pack;
use ganglion_runtime::{Config, Runtime};
use ganglion_trace::Recorder;

use crate::{
    Bytes, Engine, Error, ErrorKind, Request, Result, Tokenizer, Trace,
    budget::free_memory,
    builder::Settings,
    calibration::Profiler,
    compiler::{Compiler, Lender},
    demand::Demand,
    dense::Notices,
    lifecycle::Lifecycle,
    pace,
    progress::Watcher,
    source::Found,
    thread::EngineThread,
};

/// A model that is known to fit its budget, from [`prepare`](crate::EngineBuilder::prepare).
#[derive(Debug)]
#[must_use]
pub struct PreparedEngine {
    pub(crate) model: Found,
    draft: Option<Found>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) demand: Demand,
    /// Its plan allows for reads that go through the page cache, since that is not known yet.
    pub(crate) config: Config,
    pub(crate) settings: Settings,
    pub(crate) watcher: Watcher,
}

impl PreparedEngine {
    pub(crate) fn new(
        model: Found,
        draft: Option<Found>,
        budget: Bytes,
        settings: Settings,
        watcher: Watcher,
    ) -> Result<Self> {
        pace::interval(settings.speed_limit)?;
        let (demand, _, tokenizer) =
            Demand::assess(&model, draft.as_ref(), &settings, settings.parse_limit(budget))?;
        Self::assessed(model, draft, tokenizer, demand, budget, settings, watcher)
    }

    pub(crate) fn assessed(
        model: Found,
        draft: Option<Found>,
        tokenizer: Tokenizer,
        demand: Demand,
        budget: Bytes,
        settings: Settings,
        watcher: Watcher,
    ) -> Result<Self> {
        let plan = demand.plan(budget, Options::default().readers);
        let (plan, _) = plan.map_err(|error| settings.planning.refuse(error))?;
        let mut config = Config::new(plan);
        config.interrupt = settings.interrupt.clone();
        config.kept_prompts = settings.kept_prompts;
        config.verify = settings.verify;
        settings.experiment.apply(&mut config, &settings.planning.label)?;
        config.free_memory = settings.is_automatic.then_some(free_memory);
        settings.tuning.apply(&mut config)?;
        Ok(Self { model, draft, tokenizer, demand, config, settings, watcher })
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The context that the engine will have, in tokens.
    pub fn context(&self) -> usize {
        self.config.plan.context
    }

    /// The memory budget that the engine will keep to.
    pub fn memory(&self) -> Bytes {
        self.config.plan.budget
    }

    /// The number of threads that will compute.
    pub fn threads(&self) -> usize {
        self.config.plan.threads
    }

    /// The path of the model's pack, once it has one.
    pub fn pack_path(&self) -> Option<&Path> {
        self.model.pack()?.path()
    }

    /// Finds out now whether the engine will take `request`, and returns the length of its prompt.
    ///
    /// # Errors
    ///
    /// As [`Engine::generate`].
    pub fn check(&self, request: &Request) -> Result<usize> {
        let encoded = request.encode(&self.tokenizer, self.context())?;
        let (compiler, pool) = (Compiler::new(self.settings.compiler), self.config.plan.pool);
        Ok(compiler.compile(encoded, &self.tokenizer, Lender::Pool(pool))?.tokens.len())
    }

    /// Downloads and converts whatever has not been, without loading it. A sparse model is
    /// [profiled](crate::EngineBuilder::calibration) as well.
    ///
    /// # Errors
    ///
    /// If the weights cannot be read, the pack cannot be written, or the conversion is cancelled.
    pub fn convert(mut self) -> Result<Self> {
        let (threads, name, profiler) =
            (self.threads(), self.model.name().to_owned(), self.profiler()?);
        let mut pack = self.model.into_pack(&mut self.watcher, threads)?;
        if let Some((profiler, path)) = profiler.zip(pack.path()) {
            match profiler.run(&name, &pack, path, &mut self.watcher) {
                Ok(sorted) => pack = sorted,
                Err(error) if error.kind() == ErrorKind::System => {
                    let notice = format!("the model runs slower without its profile: {error}");
                    self.settings.notices.push(notice);
                }
                Err(error) => return Err(error),
            }
        }
        self.model = Found::Pack(pack);
        // A draft model is held whole, so the order of its neurons does not matter.
        let draft = self.draft.map(|draft| draft.into_pack(&mut self.watcher, threads));
        self.draft = draft.transpose()?.map(Found::Pack);
        Ok(self)
    }

    /// How to profile the model's pack in the cache, if it needs that. A model runs without a
    /// profile too, so a budget that has no room for making one leaves that to a later run.
    fn profiler(&self) -> Result<Option<Profiler>> {
        if matches!(self.model, Found::Pack(_)) {
            return Ok(None);
        }
        match Profiler::new(&self.model, &self.tokenizer, self.memory(), &self.settings) {
            Err(error) if matches!(error.kind(), ErrorKind::BudgetTooSmall { .. }) => Ok(None),
            outcome => outcome,
        }
    }

    /// Converts whatever has not been, reads the weights that stay in memory, and starts the engine.
    ///
    /// # Errors
    ///
    /// As [`convert`](Self::convert), or if the pack is damaged, the system refuses memory, or the
    /// load is cancelled.
    pub fn load(self) -> Result<Engine> {
        let Self { model, draft, tokenizer, mut demand, mut config, settings, mut watcher } =
            self.convert()?;
        let (budget, context) = (config.plan.budget, config.plan.context);
        let mut convert = |model: Found| model.into_pack(&mut watcher, config.plan.threads);
        let (pack, draft) = (convert(model)?, draft.map(convert).transpose()?);

        let cached = draft.iter().chain([&pack]).any(|pack| uses_page_cache(pack, &config.flash));
        let readers = if cached { config.flash.readers } else { 0 };
        let (plan, readers) = demand.plan(budget, readers).map_err(Error::plan)?;
        // More room can mean a shorter context, if it lets an embedding table in.
        if plan.context >= context {
            config.plan = plan;
            config.plan.context = context;
        }
        settings.planning.settle(&pack, &mut config, &settings)?;
        if cached {
            // Each read in flight holds page cache, so there may be only as many as were paid for.
            config.flash.readers = readers;
            match config.flash.backend {
                Backend::IoUring => config.flash.depth = readers,
                _ => config.flash.backend = Backend::Threads,
            }
        }
        let trace = settings.trace.map(|capacity| Trace(Recorder::new(capacity.to_usize())));
        config.recorder = trace.clone().map_or_else(Recorder::off, |trace| trace.0);
        describe(&config, &settings.planning.label, settings.experiment.notice());
        config.on_load = Some(watcher.into_load_watcher());

        let (plan, status) = (config.plan.clone(), config.dense.status.clone());
        let (text, interrupt) = (tokenizer.0.clone(), config.interrupt.clone());
        let load =
            move || Runtime::new(&pack, draft.as_ref(), text, config).map_err(Error::runtime);
        let (thread, mut notices) = EngineThread::spawn(interrupt, load)?;
        notices.extend(settings.experiment.notice().into_iter().chain(settings.notices));
        demand.settle_dense(status.holds_library());
        let lifecycle = Lifecycle::new(demand, readers, plan);
        let notices = Notices::new(notices, status, settings.dense.listener);
        let (compiler, draft) = (Compiler::new(settings.compiler), settings.draft);
        let engine = Engine { thread, tokenizer, compiler, lifecycle, draft, trace, notices };
        engine.set_speed_limit(settings.speed_limit)?;
        Ok(engine)
    }
}

/// Tells the trace what is being run.
fn describe(
    Config { recorder, plan, policy, kernels, .. }: &Config,
    model: &str,
    device: Option<String>,
) {
    recorder.describe("model", model);
    recorder.describe("budget", plan.budget);
    recorder.describe("policy", policy.name());
    recorder.describe("compute", format_args!("{} threads, {}", plan.threads, kernels.name()));
    device.into_iter().for_each(|device| recorder.describe("device", device));
}

/// Whether reading `pack` takes page cache. A failure is left for the runtime to report.
fn uses_page_cache(pack: &Pack, options: &Options) -> bool {
    let options = Options { backend: Backend::Threads, readers: 1, ..options.clone() };
    !Flash::open_windows(pack.windows(), options).is_ok_and(|flash| flash.page_cache_bytes() == 0)
}
