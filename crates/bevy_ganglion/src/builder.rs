//! Describing an engine, and all that can be asked of a model without running it.

use std::{num::NonZero, path::PathBuf, thread};

use ganglion_kernels::KvFormat;
use ganglion_model::{Output, ParseLimit, Quant};
use ganglion_plan::Cores;
use ganglion_runtime::{Draft, Interrupt, Verify};

use crate::{
    Budget, Bytes, Cancel, Engine, Error, ErrorKind, ModelInfo, ModelSource, PreparedEngine,
    Progress, Result, Tokenizer, Tuning,
    calibration::Calibration,
    demand::Demand,
    dense::DenseSettings,
    laboratory::Experiment,
    planning::{Planning, Store},
    progress::Watcher,
    source::Found,
};

/// The settings of an [`Engine`], from [`Engine::builder`].
#[derive(Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(crate) model: ModelSource,
    draft_model: Option<ModelSource>,
    quant: Option<Quant>,
    cache: Option<PathBuf>,
    pub(crate) budget: Budget,
    pub(crate) settings: Settings,
    pub(crate) watcher: Watcher,
}

/// The settings that outlast the finding of the model.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub context: Option<usize>,
    pub threads: usize,
    pub kept_prompts: usize,
    pub kv_cache: KvCacheFormat,
    pub dense: DenseSettings,
    pub draft: Option<Draft>,
    pub host: Bytes,
    pub grammars: Option<Bytes>,
    pub compiler: Option<Bytes>,
    pub speed_limit: Option<f32>,
    pub trace: Option<Bytes>,
    pub verify: Verify,
    pub calibration: Calibration,
    pub experiment: Experiment,
    pub planning: Planning,
    pub tuning: Tuning,
    pub interrupt: Interrupt,
    /// Whether the budget follows the memory that is free.
    pub is_automatic: bool,
    /// Lines for the user about what happened before the load.
    pub notices: Vec<String>,
}

impl Settings {
    pub fn parse_limit(&self, budget: Bytes) -> ParseLimit {
        ParseLimit { budget: budget.0, reserved: self.host.0 }
    }
}

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvCacheFormat {
    /// Half-precision floats.
    #[default]
    F16,
    /// Bytes with a scale. It takes about half the memory, and changes the logits slightly.
    Q8,
}

impl KvCacheFormat {
    pub(crate) fn into_kernels(self) -> KvFormat {
        match self {
            Self::F16 => KvFormat::F16,
            Self::Q8 => KvFormat::Q8,
        }
    }
}

impl EngineBuilder {
    pub(crate) fn new(model: ModelSource) -> Self {
        Self {
            model,
            draft_model: None,
            quant: None,
            cache: None,
            budget: Budget::Auto,
            settings: Settings {
                threads: Cores::detect().default_threads(),
                ..Settings::default()
            },
            watcher: Watcher::default(),
        }
    }

    /// The most memory that the engine takes at any moment, conversion included. The default is
    /// [`Budget::Auto`]. One above the limit of the process's cgroup is lowered to that, with a notice.
    pub fn memory(self, budget: impl Into<Budget>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// How much of the budget to leave for the rest of the process. The default is none.
    pub fn host_memory(mut self, reserved: Bytes) -> Self {
        self.settings.host = reserved;
        self
    }

    /// Keeps this much for the replies that follow [grammars](crate::Grammar), and room for the
    /// index that they share, even beside a full context. It caches weights until they need it. By
    /// default they have only what the longest running request leaves.
    pub fn grammar_memory(mut self, reserved: Bytes) -> Self {
        self.settings.grammars = Some(reserved);
        self
    }

    /// Sets this much aside for compiling [grammars](crate::Grammar), and refuses one that needs
    /// more. They are then compiled one at a time on the caller's thread, while replies go on. By
    /// default the engine compiles each between two steps, in memory that cached weights give up.
    pub fn compiler_memory(mut self, reserved: Bytes) -> Self {
        self.settings.compiler = Some(reserved);
        self
    }

    /// The most tokens in a prompt and its reply together. The default is as many as the model and
    /// the budget allow, and at least 512.
    pub fn context(mut self, tokens: usize) -> Self {
        self.settings.context = Some(tokens);
        self
    }

    /// How many threads compute. The most is one for each core available, and the default leaves
    /// out a phone's little cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = threads.clamp(1, cores());
        self.settings.planning.threads = Some(threads);
        self
    }

    /// Keeps the KV caches of this many finished requests for later ones to start from, while the
    /// budget can spare them. It suits callers that interleave chats without a
    /// [`Conversation`](crate::Conversation) for each. By default one is kept only until the next
    /// request arrives.
    pub fn kept_prompts(mut self, count: usize) -> Self {
        self.settings.kept_prompts = count;
        self
    }

    /// How weights that arrive as floats are stored. By default a GGUF file stays as it is, and a
    /// checkpoint gets about 4.5 bits a weight. A pack cannot be given one.
    pub fn quant(self, quant: Quant) -> Self {
        Self { quant: Some(quant), ..self }
    }

    /// How keys and values are stored.
    pub fn kv_cache(mut self, format: KvCacheFormat) -> Self {
        self.settings.kv_cache = format;
        self
    }

    /// Guesses the next tokens from what followed the last few before, so that one pass over the
    /// weights can confirm several. This changes the speed, never the text.
    pub fn draft_by_lookup(mut self) -> Self {
        self.settings.draft = Some(Draft::Lookup);
        Self { draft_model: None, ..self }
    }

    /// Guesses with a smaller model of the same vocabulary, which is held whole inside the budget.
    pub fn draft_model(mut self, model: impl Into<ModelSource>) -> Self {
        self.settings.draft = Some(Draft::Model);
        Self { draft_model: Some(model.into()), ..self }
    }

    /// Starts with this [speed limit](Engine::set_speed_limit). The default is none.
    pub fn speed_limit(mut self, tokens_per_second: f32) -> Self {
        self.settings.speed_limit = Some(tokens_per_second);
        self
    }

    /// Where converted models and profiles are kept. The default is `GANGLION_CACHE`, or else `ganglion` in the
    /// user's cache folder.
    pub fn cache_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Reports on any conversion, on the thread that waits for it.
    pub fn on_progress(mut self, report: impl FnMut(Progress<'_>) + Send + 'static) -> Self {
        self.watcher.progress = Some(Box::new(report));
        self
    }

    /// Reports how much of the weights that start in memory has been read, and how much there is,
    /// on the engine's thread. A draft model's are counted afresh.
    pub fn on_load(mut self, report: impl FnMut(Bytes, Bytes) + Send + 'static) -> Self {
        self.watcher.load = Some(Box::new(report));
        self
    }

    /// A flag that ends the conversion or the load, and leaves nothing half done behind.
    pub fn cancel_on(mut self, cancel: Cancel) -> Self {
        self.watcher.cancel = cancel;
        self
    }

    /// Records a [`Trace`](crate::Trace) in this much of the budget. A mebibyte holds about 30,000
    /// records.
    pub fn trace(mut self, capacity: Bytes) -> Self {
        self.settings.trace = Some(capacity);
        self
    }

    /// Compares every read of the weights with its checksum, which slows a model that streams.
    ///
    /// By default a cluster is checked when it is first read, and again only if the pack's file has
    /// been written to. This is for storage that may give other bytes the second time, unnoticed.
    pub fn verify_every_read(mut self) -> Self {
        self.settings.verify = Verify::EveryRead;
        self
    }

    #[doc(hidden)]
    pub fn tuning(mut self, tuning: Tuning) -> Self {
        self.settings.tuning = tuning;
        self
    }

    /// Converts the model unless that has been done, loads it, and starts the engine.
    ///
    /// # Errors
    ///
    /// As [`prepare`](Self::prepare) and [`PreparedEngine::load`].
    pub fn build(self) -> Result<Engine> {
        self.prepare()?.load()
    }

    /// Does the part of [`build`](Self::build) that needs no weights.
    ///
    /// # Errors
    ///
    /// If the model or its tokenizer is missing, damaged or unsupported, the budget is too small, or
    /// the [plan](Self::plan) does not suit them.
    pub fn prepare(mut self) -> Result<PreparedEngine> {
        self.settings.planning.store = Store::new(self.cache.as_deref());
        self.settings.planning.label = self.model.label();
        let budget = self.settings.planning.memory(self.budget)?;
        let has_plan = self.settings.planning.plan.is_some();
        self.settings.is_automatic = self.budget == Budget::Auto && !has_plan;
        self.settings.notices.extend(self.budget.notice().filter(|_| !has_plan));
        if let Some(path) = &self.settings.experiment.record {
            let mut models = self.draft_model.iter().chain([&self.model]);
            models.try_for_each(|model| model.check_output(Output::Recording, path))?;
        }
        let asked = self.budget;
        let found = self.find().and_then(|model| Ok((model, self.find_draft()?)));
        let prepared = found.and_then(|(model, draft)| {
            PreparedEngine::new(model, draft, budget, self.settings, self.watcher)
        });
        prepared.map_err(|error| match (error.kind(), asked.notice()) {
            (ErrorKind::BudgetTooSmall { .. }, Some(lowered)) => error.about(&lowered),
            _ => error,
        })
    }

    /// Describes the model, and the memory that it needs with these settings. No weight is read.
    ///
    /// # Errors
    ///
    /// If the model or its tokenizer is missing, damaged or unsupported.
    pub fn inspect(&self) -> Result<ModelInfo> {
        let (model, draft) = (self.find()?, self.find_draft()?);
        let (demand, manifest, tokenizer) =
            Demand::assess(&model, draft.as_ref(), &self.settings, self.parse_limit())?;
        Ok(ModelInfo::new(&model, &manifest, &tokenizer, demand.needs()))
    }

    /// Loads the tokenizer alone. This needs neither weights nor a supported architecture.
    ///
    /// # Errors
    ///
    /// If the tokenizer is missing, damaged or unsupported.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(self.find()?.tokenizer(self.parse_limit())?.0)
    }

    /// Reads the whole of the model's pack, and compares it with its checksums.
    ///
    /// # Errors
    ///
    /// If it is damaged, or the model has not been converted.
    pub fn verify(&self) -> Result<()> {
        let model = self.find()?;
        let message = "only a pack has checksums to verify: run or pack this model first";
        let unconverted = || Error::new(ErrorKind::NotFound, message).about(model.name());
        model.pack().ok_or_else(unconverted)?.verify().map_err(Error::model)
    }

    pub(crate) fn find(&self) -> Result<Found> {
        self.model.find(self.quant, self.cache.as_deref(), self.hub_settings(), self.parse_limit())
    }

    fn find_draft(&self) -> Result<Option<Found>> {
        let find = |model: &ModelSource| {
            model.find(None, self.cache.as_deref(), self.hub_settings(), self.parse_limit())
        };
        self.draft_model.as_ref().map(find).transpose()
    }

    /// A budget that cannot be worked out is left for whoever needs it to report.
    pub(crate) fn parse_limit(&self) -> ParseLimit {
        let budget = self.settings.planning.memory(self.budget);
        budget.map_or(ParseLimit::NONE, |budget| self.settings.parse_limit(budget))
    }

    /// The environment's, with waits that the caller hears of and can cancel.
    fn hub_settings(&self) -> ganglion_model::HubSettings {
        let mut hub = ganglion_model::HubSettings::from_env();
        hub.cancel = Some(self.watcher.cancel.flag.clone());
        hub.on_wait = self.settings.dense.listener.as_ref().map(|listener| listener.0.clone());
        hub
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}
