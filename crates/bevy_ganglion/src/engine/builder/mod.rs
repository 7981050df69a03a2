//! Describing an engine, and all that can be asked of a model without running it.
//!
//! A setting that the runtime acts on is written straight to its [`Config`]. The builder's own
//! fields are what it takes to find the model ([`source`]) and to divide the budget ([`demand`]).

pub(crate) mod demand;
pub(crate) mod drafts;
pub(crate) mod info;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod source;

use std::{
    num::NonZero,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use ganglion_model::{HubSettings, ParseLimit, Quant};
use ganglion_npu::Provider;
use ganglion_plan::{Cores, DenseDevice, DenseRequest, DeviceProfile, PlanFile};
use ganglion_runtime::{Config, Draft, Routing, Verify};

use super::thread::lock;
use crate::{Budget, Bytes, Cancel, Error, ErrorKind, KvCacheFormat, Pooling, Result, Tokenizer};
use progress::{Callbacks, Progress};
use source::{Found, InPlace, ModelSource};

/// The settings of an [`Engine`](crate::Engine), from [`Engine::builder`](crate::Engine::builder).
#[derive(Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(crate) config: Config,
    pub(crate) callbacks: Callbacks,

    pub(crate) model: ModelSource,
    pub(crate) draft_model: Option<ModelSource>,
    pub(crate) quant: Option<Quant>,
    pub(crate) in_place: bool,
    pub(crate) cache_folder: Option<PathBuf>,
    pub(crate) calibration: Calibration,

    pub(crate) budget: Budget,
    pub(crate) host_memory: Bytes,
    pub(crate) prompt_cache: Option<PathBuf>,
    pub(crate) prompt_cache_size: Bytes,
    pub(crate) grammar_memory: Option<Bytes>,
    pub(crate) compiler_memory: Option<Bytes>,
    pub(crate) trace_memory: Option<Bytes>,

    pub(crate) plan: Option<PlanFile>,
    pub(crate) context: Option<usize>,
    pub(crate) kv_cache: KvCacheFormat,
    /// Unset, it is left to [`Self::drafts`].
    pub(crate) draft: Option<Option<Draft>>,
    pub(crate) threads: usize,
    /// It may be more than this machine has cores, in a plan for another.
    pub(crate) asked_threads: Option<usize>,
    /// `None` leaves the choice to a plan.
    pub(crate) dense: Option<Dense>,
    pub(crate) accelerator: DenseRequest,
    /// Overrides the plan's.
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) speed_limit: Option<f32>,
    /// Overrides the model's own.
    pub(crate) pooling: Option<Pooling>,

    /// Whether the configuration's policy is the user's, which a later one adds to.
    pub(crate) has_policy: bool,
    /// It can be set before there is a recording to apply it to.
    pub(crate) record_inputs: bool,
    pub(crate) simulated: Option<DeviceProfile>,
}

/// What computes the hottest clusters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dense {
    /// The engine's own threads.
    #[default]
    Cpu,
    /// An NPU through ONNX Runtime, or that library's own kernels where there is none. It needs the
    /// cargo feature `onnx`. The logits change slightly, and from run to run.
    Onnx,
    /// A GPU through wgpu, which takes whatever it has room for and is the faster at. It needs the
    /// cargo feature `gpu`. The logits change slightly, and from run to run.
    Gpu,
}

/// What a sparse model is profiled with.
#[derive(Clone, Debug)]
pub(crate) enum Calibration {
    BuiltIn,
    Text(String),
    Off,
}

impl EngineBuilder {
    pub(crate) fn new(model: ModelSource) -> Self {
        Self {
            config: Config::default(),
            callbacks: Callbacks::default(),
            model,
            draft_model: None,
            quant: None,
            in_place: true,
            cache_folder: None,
            calibration: Calibration::BuiltIn,
            budget: Budget::Auto,
            host_memory: Bytes(0),
            prompt_cache: None,
            prompt_cache_size: Bytes::mib(8 << 10),
            grammar_memory: None,
            compiler_memory: None,
            trace_memory: None,
            plan: None,
            context: None,
            kv_cache: KvCacheFormat::default(),
            draft: None,
            threads: Cores::detect().default_threads(),
            asked_threads: None,
            dense: None,
            accelerator: DenseRequest::new(DenseDevice::Onnx(Provider::native())),
            prefill_chunk: None,
            speed_limit: None,
            pooling: None,
            has_policy: false,
            record_inputs: false,
            simulated: None,
        }
    }

    /// Describes another engine like this one. The two share their callbacks and their `cancel_on` flag.
    pub(crate) fn duplicate(&self) -> Self {
        Self {
            config: self.config.for_another_runtime(),
            callbacks: self.callbacks.clone(),
            model: self.model.clone(),
            draft_model: self.draft_model.clone(),
            cache_folder: self.cache_folder.clone(),
            prompt_cache: self.prompt_cache.clone(),
            calibration: self.calibration.clone(),
            plan: self.plan.clone(),
            simulated: self.simulated.clone(),
            ..*self
        }
    }

    /// The most memory that the engine takes at any moment, conversion included. The default is
    /// [`Budget::Auto`]. One above the limit of the process's cgroup is lowered to that, with a notice.
    pub fn memory(self, budget: impl Into<Budget>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// How much of the budget to leave for the rest of the process. The default is none.
    pub fn host_memory(self, reserved: Bytes) -> Self {
        Self { host_memory: reserved, ..self }
    }

    /// Keeps this much for the replies that follow [grammars](crate::Grammar), and room for the
    /// index that they share, even beside a full context. It caches weights until they need it. By
    /// default they have only what the longest running request leaves.
    pub fn grammar_memory(self, reserved: Bytes) -> Self {
        Self { grammar_memory: Some(reserved), ..self }
    }

    /// Sets this much aside for compiling [grammars](crate::Grammar), and refuses one that needs
    /// more. They are then compiled one at a time on the caller's thread, while replies go on. By
    /// default the engine compiles each between two steps, in memory that cached weights give up.
    pub fn compiler_memory(self, reserved: Bytes) -> Self {
        Self { compiler_memory: Some(reserved), ..self }
    }

    /// The most tokens in a prompt and its reply together. The default is as many as the model and
    /// the budget allow, and at least 512.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// How many threads compute. The most is one for each core available, and the default leaves
    /// out a phone's little cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.clamp(1, thread::available_parallelism().map_or(1, NonZero::get));
        self.asked_threads = Some(threads);
        self
    }

    /// Keeps the KV caches of this many finished requests for later ones to start from, while the
    /// budget can spare them. It suits callers that interleave chats without a
    /// [`Conversation`](crate::Conversation) for each. By default one is kept only until the next
    /// request arrives.
    pub fn kept_prompts(mut self, count: usize) -> Self {
        self.config.kept_prompts = count;
        self
    }

    /// Keeps computed prompts in a `folder`, so that a later request or a later process reads them
    /// and does not compute them again. **The files hold what people wrote**, and are only for their owner to read.
    ///
    /// They take up to 8 GiB, unless [a size](Self::prompt_cache_size) is given. Dropping the engine waits
    /// for the last of them to be written.
    pub fn prompt_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { prompt_cache: Some(folder.into()), ..self }
    }

    /// The most that the [prompt cache](Self::prompt_cache) may take. Those that were used longest ago
    /// go first. With a size of zero it is only read, which suits one that an app ships.
    pub fn prompt_cache_size(self, most: Bytes) -> Self {
        Self { prompt_cache_size: most, ..self }
    }

    /// How weights that arrive as floats are stored. By default a GGUF file stays as it is, and a
    /// checkpoint gets about 4.5 bits a weight. A pack cannot be given one.
    pub fn quant(self, quant: Quant) -> Self {
        Self { quant: Some(quant), ..self }
    }

    /// Whether a GGUF file on disk runs where it lies, which is the default. Otherwise it is converted
    /// to a pack in the cache, which has checksums and streams a little faster.
    ///
    /// A pack that is there already is used in any case. A [`quant`](Self::quant), an
    /// [accelerator](Self::dense), [`verify_every_read`](Self::verify_every_read), a plan that was made
    /// for the pack, and a sparse model all need one.
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// Fills the cache of weights before the engine starts, which suits a loading screen or a
    /// benchmark. By default the first reply reads only what it needs, and the cache fills behind it.
    pub fn preload(mut self) -> Self {
        self.config.preload = true;
        self
    }

    /// How keys and values are stored.
    pub fn kv_cache(self, format: KvCacheFormat) -> Self {
        Self { kv_cache: format, ..self }
    }

    /// How a mixture's tokens choose their experts. The default is [`Routing::Exact`].
    pub fn routing(mut self, routing: Routing) -> Self {
        self.config.routing = routing;
        self
    }

    /// What computes the hottest clusters. If an accelerator is missing, has no room in the budget or
    /// fails, the CPU takes its work, no token is lost, and one
    /// [notice](crate::Engine::notices) says why.
    pub fn dense(self, backend: Dense) -> Self {
        Self { dense: Some(backend), ..self }
    }

    /// The accelerator that is wanted, if one is.
    pub(crate) fn dense_request(&self) -> Option<DenseRequest> {
        let mut request = self.accelerator;
        request.device = match (self.dense?, request.device) {
            (Dense::Cpu, _) => return None,
            (Dense::Gpu, _) => DenseDevice::Gpu,
            (Dense::Onnx, DenseDevice::Gpu) => DenseDevice::Onnx(Provider::native()),
            (Dense::Onnx, planned) => planned,
        };
        Some(request)
    }

    /// Uses [`Dense::Gpu`] on the app's own device and queue, in submissions that take a small share
    /// of a frame.
    #[cfg(feature = "gpu")]
    pub fn shared_gpu(mut self, gpu: crate::SharedGpu) -> Self {
        self.config.dense.gpu.shared = Some(gpu);
        self.dense(Dense::Gpu)
    }

    /// The most that an accelerator takes for its copies of weights and its scratch.
    ///
    /// If it shares the CPU's memory this is a part of the budget, by default half of what the least
    /// budget and its library leave. A card's own memory is outside the budget, and the default is
    /// half of that, or a quarter if the device is the app's.
    pub fn dense_memory(mut self, sessions: Bytes) -> Self {
        self.accelerator.sessions = Some(sessions);
        self
    }

    /// Speculative decoding: drafts the next tokens from what followed the last few before, so that
    /// one pass over the weights can confirm several. This changes the speed, never the text.
    ///
    /// It is the default where a [head](Self::draft_by_head) is not, but for an engine that records or
    /// has an accelerator.
    pub fn draft_by_lookup(self) -> Self {
        Self { draft: Some(Some(Draft::Lookup)), draft_model: None, ..self }
    }

    /// Drafts with the model's own multi-token-prediction head, and by lookup where that is sure.
    ///
    /// It is the default for a model that has one, if the budget pins the fixed weights with it. A
    /// mixture that streams does without, since each draft token would read experts of its own.
    pub fn draft_by_head(self) -> Self {
        Self { draft: Some(Some(Draft::Head)), draft_model: None, ..self }
    }

    /// Makes one token of each reply in each pass over the weights.
    pub fn no_drafts(self) -> Self {
        Self { draft: Some(None), draft_model: None, ..self }
    }

    /// Drafts with a smaller model of the same vocabulary, or with the model's own assistant. It is
    /// held whole inside the budget.
    pub fn draft_model(self, model: impl Into<ModelSource>) -> Self {
        Self { draft: Some(Some(Draft::Model)), draft_model: Some(model.into()), ..self }
    }

    /// Starts with this [speed limit](crate::Engine::set_speed_limit). The default is none.
    pub fn speed_limit(self, tokens_per_second: f32) -> Self {
        Self { speed_limit: Some(tokens_per_second), ..self }
    }

    /// How [embeddings](crate::Engine::embed) are pooled. The default is what the model's files say.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling: Some(pooling), ..self }
    }

    /// Where converted models and profiles are kept. The default is `GANGLION_CACHE`, or else
    /// `ganglion` in the user's cache folder.
    pub fn cache_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_folder: Some(folder.into()), ..self }
    }

    /// Reports on any conversion, on the thread that waits for it.
    pub fn on_progress(mut self, report: impl FnMut(Progress<'_>) + Send + 'static) -> Self {
        let report = Mutex::new(report);
        self.callbacks.progress = Some(Arc::new(move |progress| lock(&report)(progress)));
        self
    }

    /// Reports how much of the weights that the engine needs to start has been read, and how much there is,
    /// on the engine's thread. A draft model's are counted afresh.
    pub fn on_load(mut self, report: impl FnMut(Bytes, Bytes) + Send + 'static) -> Self {
        let report = Mutex::new(report);
        self.callbacks.load = Some(Arc::new(move |done, total| lock(&report)(done, total)));
        self
    }

    /// Reports a [notice](crate::Engine::notices) that comes after the load, on the engine's
    /// thread. It also reports each wait that the hub asks for, on the thread that waits.
    pub fn on_notice(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.callbacks.notice = Some(Arc::new(report));
        self
    }

    /// A flag that ends the conversion or the load, and leaves nothing half done behind.
    pub fn cancel_on(mut self, cancel: Cancel) -> Self {
        self.callbacks.cancel = cancel;
        self
    }

    /// Compares every read of the weights with its checksum, which slows a model that streams.
    ///
    /// By default a cluster is checked when it is first read, and again only if the pack's file has
    /// been written to. This is for storage that may give other bytes the second time, unnoticed.
    pub fn verify_every_read(mut self) -> Self {
        self.config.verify = Verify::EveryRead;
        self
    }

    /// For benchmarks and tests, such as those of one instruction set. It is not promised to stay.
    #[doc(hidden)]
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// The most tokens in one step, whatever the plan says. It is not promised to stay.
    #[doc(hidden)]
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self { prefill_chunk: Some(tokens.max(1)), ..self }
    }

    /// Loads the tokenizer alone. This needs neither weights nor a supported architecture.
    ///
    /// # Errors
    ///
    /// If the tokenizer is missing, damaged or unsupported.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let model = self.find_source(&self.model, self.quant, InPlace::IfEmbedded)?;
        Ok(model.tokenizer(self.parse_limit())?.0)
    }

    /// Reads the whole of the model's pack, and compares it with its checksums.
    ///
    /// # Errors
    ///
    /// If it is damaged, or the model has not been converted.
    pub fn verify(&self) -> Result<()> {
        let model = self.find()?;
        let message = "only a pack has checksums to verify: make one with `ganglion pack`";
        let unconverted = || Error::new(ErrorKind::NotFound, message).about(model.name());
        model.pack().ok_or_else(unconverted)?.verify().map_err(Error::model)
    }

    pub(crate) fn find(&self) -> Result<Found> {
        let in_place = match &self.plan {
            _ if self.dense_request().is_some() => InPlace::Never,
            Some(plan) => InPlace::IfPlanned(plan),
            None => InPlace::WithoutPack,
        };
        self.find_source(&self.model, self.quant, in_place)
    }

    /// Draft tokens would make a recording depend on timing, and so an accelerator's answer, since the
    /// size of a step decides what that computes.
    pub(crate) fn drafts(&self) -> Option<Draft> {
        let is_harmless = self.config.record.is_none() && self.dense_request().is_none();
        self.draft.unwrap_or(is_harmless.then_some(Draft::Lookup))
    }

    pub(crate) fn find_draft(&self) -> Result<Option<Found>> {
        let Some(source) = &self.draft_model else { return Ok(None) };
        let mut draft = self.find_source(source, None, InPlace::WithoutPack)?;
        draft.drop_head();
        Ok(Some(draft))
    }

    fn find_source(
        &self,
        model: &ModelSource,
        quant: Option<Quant>,
        in_place: InPlace,
    ) -> Result<Found> {
        let needs_pack = !self.in_place || self.config.verify == Verify::EveryRead;
        let in_place = if needs_pack { InPlace::Never } else { in_place };
        let mut hub = HubSettings::from_env();
        hub.cancel = Some(Arc::clone(self.callbacks.cancel.flag()));
        hub.on_wait = self.callbacks.notice.clone();
        model.find((quant, in_place), self.cache_folder.as_deref(), hub, self.parse_limit())
    }

    /// A budget that cannot be worked out is left for whoever needs it to report.
    pub(crate) fn parse_limit(&self) -> ParseLimit {
        self.resolve_budget().map_or(ParseLimit::NONE, |budget| self.parse_limit_in(budget))
    }

    pub(crate) fn parse_limit_in(&self, budget: Bytes) -> ParseLimit {
        ParseLimit { budget: budget.0, reserved: self.host_memory.0 }
    }
}

/// The memory that `budget` comes to on this machine.
pub(crate) fn resolve(budget: Budget) -> Result<Bytes> {
    budget.resolve().map_err(|cause| {
        Error::new(ErrorKind::System, format_args!("{cause}: give the budget as a size"))
    })
}
