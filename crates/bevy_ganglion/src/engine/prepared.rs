//! An engine whose budget has been settled, and whose weights have not been touched.
//!
//! Every check that needs no weights is made at this stage, before a download of gigabytes.

use std::{path::Path, sync::Mutex};

use ganglion_flash::{Backend, Flash, Options};
use ganglion_kernels::IS_OPTIMISED;
use ganglion_model::{ModelFile, Output};
use ganglion_plan::Plan;
use ganglion_runtime::{Config, Draft, Runtime, Sticky};
use ganglion_trace::Recorder;

use super::{
    builder::{demand::MemoryRequirements, drafts::WithHead, source::LocatedModel},
    lifecycle::{Lifecycle, free_memory, token_interval},
    thread::EngineThread,
};
use crate::{Budget, Bytes, Engine, EngineBuilder, Error, ErrorKind, Request, Result, Tokenizer};

/// The notice of a build whose kernels are not optimised.
pub(crate) const UNOPTIMISED: &str = "\
this debug build's kernels are not optimised, so the model is many times slower than it could be. \
Use `--release`, or add to your Cargo.toml:
[profile.dev.package.\"*\"]
opt-level = 3";

/// A model that is known to fit its budget, from [`prepare`](EngineBuilder::prepare).
#[derive(Debug)]
#[must_use]
pub struct PreparedEngine {
    pub(crate) builder: EngineBuilder,
    /// The model without its MTP head, so that the head never raises the minimum budget.
    pub(crate) model: LocatedModel,
    pub(crate) with_head: Option<WithHead>,
    pub(crate) draft: Option<LocatedModel>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) demand: MemoryRequirements,
    /// It reserves page cache, since it is not yet known whether direct I/O works.
    pub(crate) plan: Plan,
    /// Lines for the user about what happened before the load.
    pub(crate) notices: Vec<String>,
}

impl EngineBuilder {
    /// Does the part of [`build`](Self::build) that needs no weights.
    ///
    /// # Errors
    ///
    /// If the model or its tokenizer is missing, corrupt or unsupported, the budget is too small, or
    /// the [plan](Self::plan) does not suit them.
    pub fn prepare(mut self) -> Result<PreparedEngine> {
        let (budget, lowered) = (self.resolve_budget()?, self.budget.notice());
        let has_plan = self.plan.is_some();
        self.config.free_memory = (self.budget == Budget::Auto && !has_plan).then_some(free_memory);
        if let Some(record) = &self.config.record {
            let mut models = self.draft_model.iter().chain([&self.model]);
            models.try_for_each(|model| model.check_output(Output::Recording, &record.path))?;
        }
        let mut prepared =
            self.prepare_in(budget).map_err(|error| match (error.kind(), &lowered) {
                (ErrorKind::BudgetTooSmall { .. }, Some(lowered)) => error.about(lowered),
                _ => error,
            })?;
        prepared.notices.extend(lowered.filter(|_| !has_plan));
        Ok(prepared)
    }

    fn prepare_in(self, budget: Bytes) -> Result<PreparedEngine> {
        let (mut model, draft) = (self.find()?, self.find_draft()?);
        token_interval(self.speed_limit)?;
        let mut manifest = model.manifest()?;
        let (whole, file) =
            (manifest.architecture.head_layer().map(|_| manifest.clone()), model.split_head()?);
        manifest.drop_draft_head();
        let (demand, tokenizer) = MemoryRequirements::assess(
            (&model, &manifest),
            draft.as_ref(),
            &self,
            self.parse_limit_in(budget),
        )?;
        let prepared = PreparedEngine::new(self, model, draft, tokenizer, demand, budget)?;
        let PreparedEngine { builder, model, demand, plan, .. } = &prepared;
        let with_head =
            builder.plan_head((file.as_ref().unwrap_or(model), whole.as_ref()), (demand, plan))?;
        Ok(PreparedEngine {
            with_head: with_head.map(|it| WithHead { model: file, ..it }),
            ..prepared
        })
    }
}

impl PreparedEngine {
    pub(crate) fn new(
        builder: EngineBuilder,
        model: LocatedModel,
        draft: Option<LocatedModel>,
        tokenizer: Tokenizer,
        demand: MemoryRequirements,
        budget: Bytes,
    ) -> Result<Self> {
        let plan = demand.plan(budget, builder.config.flash.readers);
        let (plan, _) = plan.map_err(|error| builder.plan_error(error))?;
        builder.config.check_live().map_err(Error::runtime)?;
        Ok(Self {
            builder,
            model,
            with_head: None,
            draft,
            tokenizer,
            demand,
            plan,
            notices: Vec::new(),
        })
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The context that the engine will have, in tokens.
    pub fn context(&self) -> usize {
        self.with_head.as_ref().map_or(&self.plan, |it| &it.plan).context
    }

    /// The memory budget that the engine will keep to.
    pub fn memory(&self) -> Bytes {
        self.plan.budget
    }

    /// The number of threads that will compute.
    pub fn threads(&self) -> usize {
        self.plan.threads
    }

    /// The path of the file that the weights are read from: a GGUF file that runs in place, or the
    /// model's pack. `None` if the model is embedded or has yet to be converted.
    pub fn weights_path(&self) -> Option<&Path> {
        self.model.file()?.path()
    }

    /// Validates `request` before loading, and returns the number of tokens in its prompt.
    ///
    /// # Errors
    ///
    /// As [`Engine::generate`].
    pub fn check(&self, request: &Request) -> Result<usize> {
        let mut encoded = request.encode(&self.tokenizer, self.context())?;
        if let Some(compile) = encoded.take_compiler(&self.tokenizer) {
            let bytes = self.builder.compiler_memory.map_or(self.plan.pool, Bytes::to_usize);
            compile(bytes).map_err(Error::grammar)?;
        }
        Ok(encoded.tokens.len())
    }

    /// Starts the runtime on a model that has been converted. Without a plan of the user's, `solve`
    /// can improve on the default tuning.
    pub(crate) fn start(
        self,
        solve: fn(&EngineBuilder, &dyn ModelFile, &mut Plan),
    ) -> Result<Engine> {
        let Self { builder, mut model, with_head, draft, tokenizer, mut demand, mut plan, notices } =
            self;
        let (mut drafts, flash) = (builder.drafts(), &builder.config.flash);
        if let Some(WithHead { model: Some(whole), demand: larger, plan: own }) = with_head {
            (model, demand, plan) = (whole, larger, own);
            drafts = Some(Draft::Head);
        }
        let cached = draft.iter().chain([&model]).any(|it| uses_page_cache(it.converted(), flash));
        let readers = if cached { flash.readers } else { 0 };
        let (exact, readers) = demand.plan(plan.budget, readers).map_err(Error::plan)?;
        // More room can mean a shorter context, if it lets an embedding table in.
        if exact.context >= plan.context {
            let context = plan.context;
            plan = exact;
            plan.context = context;
        }
        match builder.plan {
            Some(_) => builder.follow_plan(model.converted(), &mut plan)?,
            None => solve(&builder, model.converted(), &mut plan),
        }
        plan.tuning.prefill_chunk = builder.prefill_chunk.unwrap_or(plan.tuning.prefill_chunk);

        let mut config = builder.config;
        let most_bytes = builder.prompt_cache_size.0;
        config.prompt_cache = builder
            .prompt_cache
            .map(|folder| ganglion_runtime::PromptCacheOptions { folder, most_bytes });
        if cached {
            // Each read in flight holds page cache, so there may be only as many as were paid for.
            config.flash.readers = readers;
            match config.flash.backend {
                Backend::IoUring => plan.tuning.read_depth = readers,
                _ => config.flash.backend = Backend::Threads,
            }
        }
        let simulated =
            builder.simulated.map(|it| format!("flash is simulated: {} ({})", it.name, it.origin));
        if let Some(capacity) = builder.trace_memory {
            config.recorder = Recorder::new(capacity.to_usize());
            describe(&config, &plan, &builder.model.label(), simulated.as_deref());
        }
        let on_notice = builder.callbacks.notice.clone();
        config.on_load = Some(builder.callbacks.into_load_watcher());

        let (recorder, accelerator) = (config.recorder.clone(), config.dense.status.clone());
        let (earlier, notices, stats) = (notices, config.notices.clone(), config.stats.clone());
        let (text, own_plan) = (tokenizer.0.clone(), plan.clone());
        let thread = EngineThread::spawn(config.interrupt.clone(), move || {
            Runtime::new(
                model.converted(),
                draft.as_ref().map(LocatedModel::converted),
                text,
                own_plan,
                config,
            )
            .map_err(Error::runtime)
        })?;
        let unoptimised = (!IS_OPTIMISED).then(|| UNOPTIMISED.to_owned());
        unoptimised.into_iter().chain(simulated).chain(earlier).for_each(|line| notices.say(line));
        on_notice.into_iter().for_each(|report| notices.listen(move |line| report(line)));
        demand.settle_dense(accelerator.holds_library());
        let engine = Engine {
            thread,
            tokenizer,
            compiler_memory: builder.compiler_memory.map(Mutex::new),
            lifecycle: Lifecycle::new(demand, readers, plan),
            draft: drafts,
            recorder,
            pooling: builder.pooling,
            cache_folder: builder.cache_folder,
            notices,
            stats,
            accelerator,
        };
        engine.set_speed_limit(builder.speed_limit)?;
        Ok(engine)
    }
}

/// Tells the trace what is being run.
fn describe(config: &Config, plan: &Plan, model: &str, device: Option<&str>) {
    let Config { recorder, policy, kernels, .. } = config;
    recorder.describe("model", model);
    recorder.describe("budget", plan.budget);
    recorder.describe("policy", policy.name());
    recorder.describe("compute", format_args!("{} threads, {}", plan.threads, kernels.name()));
    if let Some(Sticky { strength, size }) = config.routing.sticky() {
        recorder.describe("routing", format_args!("sticky, strength {strength}, size {size}"));
    }
    device.into_iter().for_each(|device| recorder.describe("device", device));
}

/// Whether reading `file` takes page cache. A failure is left for the runtime to report.
fn uses_page_cache(file: &dyn ModelFile, options: &Options) -> bool {
    let options = Options { backend: Backend::Threads, readers: 1, ..options.clone() };
    !Flash::open_windows(file.windows(), options).is_ok_and(|flash| flash.page_cache_bytes() == 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_readme_has_the_lines_that_an_unoptimised_build_asks_for() {
        let readme =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../README.md"));
        let (_, lines) = super::UNOPTIMISED.split_once('\n').unwrap();
        assert!(readme.unwrap().replace('\r', "").contains(lines));
    }
}
