//! The engine's settings, and the operations that do not run the model.
//!
//! Settings for the runtime are written straight to its [`Config`]. The builder's own fields are those
//! needed to find the model ([`source`]) and to divide the budget ([`demand`]).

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
use source::{InPlace, LocatedModel, ModelSource};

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
    /// `Some(None)` turns speculative decoding off. `None` leaves the choice to [`Self::drafts`].
    pub(crate) draft: Option<Option<Draft>>,
    pub(crate) threads: usize,
    /// The unclamped thread count, which a plan for another device can use.
    pub(crate) asked_threads: Option<usize>,
    /// `None` leaves the choice to a plan.
    pub(crate) dense: Option<Dense>,
    pub(crate) accelerator: DenseRequest,
    /// Overrides the plan's.
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) speed_limit: Option<f32>,
    /// Overrides the model's own.
    pub(crate) pooling: Option<Pooling>,

    /// Whether the user has set a policy. If so, a further one is added to it and does not replace it.
    pub(crate) has_policy: bool,
    /// Kept here because it can be set before `record` is called.
    pub(crate) record_inputs: bool,
    pub(crate) simulated: Option<DeviceProfile>,
}

/// The back end for the most frequently used weights: the CPU, or an accelerator. See [`EngineBuilder::dense`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dense {
    /// The CPU computes everything.
    #[default]
    Cpu,
    /// An NPU through ONNX Runtime, or ONNX Runtime's CPU kernels if there is no NPU. Requires the
    /// cargo feature `onnx`. The logits differ slightly from the CPU's, and between runs.
    Onnx,
    /// A GPU through wgpu. It computes whatever fits its memory and runs faster on it than on the CPU.
    /// Requires the cargo feature `gpu`. The logits differ slightly from the CPU's, and between runs.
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

    /// Clones the settings. The copy shares the callbacks and the `cancel_on` flag.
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

    /// Sets the memory budget: the maximum that the engine uses at any moment, including during conversion.
    ///
    /// The default is [`Budget::Auto`]. A budget above the process's cgroup limit is lowered to that
    /// limit, with a [notice](crate::Engine::notices).
    pub fn memory(self, budget: impl Into<Budget>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// How much of the budget to leave for the rest of the process. The default is none.
    pub fn host_memory(self, reserved: Bytes) -> Self {
        Self { host_memory: reserved, ..self }
    }

    /// Reserves memory for the state of replies that follow a [grammar](crate::Grammar), even when the
    /// context is full.
    ///
    /// Room for the vocabulary index that grammars share is added to it. The memory caches weights until a grammar
    /// needs it. By default, grammars get only what the longest running request leaves free.
    pub fn grammar_memory(self, reserved: Bytes) -> Self {
        Self { grammar_memory: Some(reserved), ..self }
    }

    /// Reserves memory for compiling [grammars](crate::Grammar). A grammar that needs more is rejected.
    ///
    /// Grammars are then compiled one at a time on the caller's thread, while other replies continue.
    /// By default the engine compiles each between two steps, and evicts cached weights to make room.
    pub fn compiler_memory(self, reserved: Bytes) -> Self {
        Self { compiler_memory: Some(reserved), ..self }
    }

    /// Sets the context length: the maximum number of tokens in a prompt and its reply together. The
    /// default is as long as the model and the budget allow, and at least 512.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Sets the number of compute threads, up to one per available core. The default is one per core,
    /// not counting a phone's little cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.clamp(1, thread::available_parallelism().map_or(1, NonZero::get));
        self.asked_threads = Some(threads);
        self
    }

    /// Keeps the KV caches of this many finished requests for prefix caching, as long as the budget has room.
    ///
    /// Use it if you interleave several chats without a [`Conversation`](crate::Conversation) for each.
    /// By default a finished request's KV cache is kept only until the next request arrives.
    pub fn kept_prompts(mut self, count: usize) -> Self {
        self.config.kept_prompts = count;
        self
    }

    /// Stores the KV caches of prompts in `folder`, so that a later request or process can read them
    /// and skip their prefill.
    ///
    /// **The files contain what users wrote, unencrypted.** On Unix only their owner can read them.
    ///
    /// The files take up to 8 GiB, unless you [set a size](Self::prompt_cache_size). Dropping the
    /// engine waits for pending writes.
    pub fn prompt_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { prompt_cache: Some(folder.into()), ..self }
    }

    /// Sets the maximum size of the [prompt cache](Self::prompt_cache). The least recently used entries
    /// are evicted first. A size of zero makes the cache read-only, for one that ships with an app.
    pub fn prompt_cache_size(self, most: Bytes) -> Self {
        Self { prompt_cache_size: most, ..self }
    }

    /// Sets the quantization of weights that the source stores as floats.
    ///
    /// By default a GGUF file is left as it is, and a checkpoint is quantized to about 4.5 bits per
    /// weight. Setting this for a pack is an error.
    pub fn quant(self, quant: Quant) -> Self {
        Self { quant: Some(quant), ..self }
    }

    /// Sets whether a local GGUF file runs in place, without conversion. The default is `true`.
    ///
    /// With `false` it is converted to a pack in the cache folder. A pack has checksums, and streams a
    /// little faster.
    ///
    /// If the cache folder already has the model's pack, that is used either way. A [`quant`](Self::quant), an
    /// [accelerator](Self::dense), [`verify_every_read`](Self::verify_every_read), a plan that was made for the
    /// pack, and a sparse model all require a pack.
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// Fills the weight cache before the engine starts, for a loading screen or a benchmark. By default
    /// the first reply reads only what it needs, and the cache fills in the background.
    pub fn preload(mut self) -> Self {
        self.config.preload = true;
        self
    }

    /// Sets the format of the KV cache. The default is `F16`.
    pub fn kv_cache(self, format: KvCacheFormat) -> Self {
        Self { kv_cache: format, ..self }
    }

    /// Sets how an MoE model routes tokens to experts. The default is [`Routing::Exact`].
    pub fn routing(mut self, routing: Routing) -> Self {
        self.config.routing = routing;
        self
    }

    /// Chooses the CPU or an accelerator for the most frequently used weights.
    ///
    /// If the accelerator is missing, does not fit the budget or fails, the CPU takes over without
    /// losing a token, and a [notice](crate::Engine::notices) says why.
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

    /// Uses [`Dense::Gpu`] on the app's own wgpu device and queue. Each submission is kept to a small
    /// part of a frame.
    #[cfg(feature = "gpu")]
    pub fn shared_gpu(mut self, gpu: crate::SharedGpu) -> Self {
        self.config.dense.gpu.shared = Some(gpu);
        self.dense(Dense::Gpu)
    }

    /// Sets the maximum memory that an accelerator uses for its copies of weights and its scratch buffers.
    ///
    /// If the accelerator shares the CPU's memory, this is part of the budget. The default is then half of what
    /// remains after the minimum budget and the accelerator's library. A discrete GPU's memory is outside the
    /// budget. The default is then half of that memory, or a quarter if the device is shared with the app.
    pub fn dense_memory(mut self, sessions: Bytes) -> Self {
        self.accelerator.sessions = Some(sessions);
        self
    }

    /// Uses speculative decoding with n-gram (prompt) lookup.
    ///
    /// Draft tokens are copied from what followed the last few tokens earlier in the text, and one pass
    /// over the weights verifies several of them. This changes the speed, never the text.
    ///
    /// This is the default, unless the model's [MTP head](Self::draft_by_head) is used, or the engine
    /// records or has an accelerator.
    pub fn draft_by_lookup(self) -> Self {
        Self { draft: Some(Some(Draft::Lookup)), draft_model: None, ..self }
    }

    /// Uses speculative decoding with the model's MTP (multi-token prediction) head, and with n-gram
    /// lookup where that is confident.
    ///
    /// This is the default for a model with such a head, if the budget keeps the head and the fixed weights in
    /// memory. It is not the default for an MoE model that streams from flash, because each draft token would read
    /// its own experts, nor if the head would stop the model from fitting in memory.
    pub fn draft_by_head(self) -> Self {
        Self { draft: Some(Some(Draft::Head)), draft_model: None, ..self }
    }

    /// Turns speculative decoding off, so each pass over the weights yields one token per reply.
    pub fn no_drafts(self) -> Self {
        Self { draft: Some(None), draft_model: None, ..self }
    }

    /// Uses speculative decoding with a draft model: a smaller model with the same vocabulary, or this
    /// model's own assistant model. The draft model is kept entirely in memory, within the budget.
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

    /// Sets a callback for the progress of any download and conversion. It runs on the thread that started them.
    pub fn on_progress(mut self, report: impl FnMut(Progress<'_>) + Send + 'static) -> Self {
        let report = Mutex::new(report);
        self.callbacks.progress = Some(Arc::new(move |progress| lock(&report)(progress)));
        self
    }

    /// Sets a callback for the progress of reading the weights that the engine needs to start.
    ///
    /// It receives the bytes read so far and the total, on the engine's thread. The count restarts for
    /// a draft model.
    pub fn on_load(mut self, report: impl FnMut(Bytes, Bytes) + Send + 'static) -> Self {
        let report = Mutex::new(report);
        self.callbacks.load = Some(Arc::new(move |done, total| lock(&report)(done, total)));
        self
    }

    /// Sets a callback for [notices](crate::Engine::notices) that arise after loading. It runs on the
    /// engine's thread.
    ///
    /// It is also called whenever the Hugging Face Hub asks a download to wait, on the downloading thread.
    pub fn on_notice(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.callbacks.notice = Some(Arc::new(report));
        self
    }

    /// Sets a flag that cancels the conversion or the load. Cancelling leaves nothing half written.
    pub fn cancel_on(mut self, cancel: Cancel) -> Self {
        self.callbacks.cancel = cancel;
        self
    }

    /// Verifies the checksum on every read of the weights, which slows down a model that streams from flash.
    ///
    /// By default a cluster is verified when it is first read, and again only if the pack has been
    /// modified. Use this for storage that may silently return different bytes on a later read.
    pub fn verify_every_read(mut self) -> Self {
        self.config.verify = Verify::EveryRead;
        self
    }

    /// Edits the runtime's configuration, for benchmarks and tests. This is not a stable API.
    #[doc(hidden)]
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Sets the maximum number of tokens in one step, overriding the plan. This is not a stable API.
    #[doc(hidden)]
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self { prefill_chunk: Some(tokens.max(1)), ..self }
    }

    /// Loads the tokenizer alone. This needs neither weights nor a supported architecture.
    ///
    /// # Errors
    ///
    /// If the tokenizer is missing, corrupt or unsupported.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let model = self.find_source(&self.model, self.quant, InPlace::IfEmbedded)?;
        Ok(model.tokenizer(self.parse_limit())?.0)
    }

    /// Reads the whole of the model's pack, and compares it with its checksums.
    ///
    /// # Errors
    ///
    /// If it is corrupt, or the model has not been converted.
    pub fn verify(&self) -> Result<()> {
        let model = self.find()?;
        let message = "only a pack has checksums to verify: make one with `ganglion pack`";
        let unconverted = || Error::new(ErrorKind::NotFound, message).about(model.name());
        model.pack().ok_or_else(unconverted)?.verify().map_err(Error::model)
    }

    pub(crate) fn find(&self) -> Result<LocatedModel> {
        let in_place = match &self.plan {
            _ if self.dense_request().is_some() => InPlace::Never,
            Some(plan) => InPlace::IfPlanned(plan),
            None => InPlace::WithoutPack,
        };
        self.find_source(&self.model, self.quant, in_place)
    }

    /// The source of draft tokens. The default is none with a recording or an accelerator. Drafting makes step
    /// sizes depend on timing, which would make the recording, or the accelerator's results, vary between runs.
    pub(crate) fn drafts(&self) -> Option<Draft> {
        let is_harmless = self.config.record.is_none() && self.dense_request().is_none();
        self.draft.unwrap_or(is_harmless.then_some(Draft::Lookup))
    }

    pub(crate) fn find_draft(&self) -> Result<Option<LocatedModel>> {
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
    ) -> Result<LocatedModel> {
        let needs_pack = !self.in_place || self.config.verify == Verify::EveryRead;
        let in_place = if needs_pack { InPlace::Never } else { in_place };
        let mut hub = HubSettings::from_env();
        hub.cancel = Some(Arc::clone(self.callbacks.cancel.flag()));
        hub.on_wait = self.callbacks.notice.clone();
        model.find((quant, in_place), self.cache_folder.as_deref(), hub, self.parse_limit())
    }

    /// The memory limit for parsing model files. If the budget cannot be resolved, a later step reports that.
    pub(crate) fn parse_limit(&self) -> ParseLimit {
        self.resolve_budget().map_or(ParseLimit::NONE, |budget| self.parse_limit_in(budget))
    }

    pub(crate) fn parse_limit_in(&self, budget: Bytes) -> ParseLimit {
        ParseLimit { budget: budget.0, reserved: self.host_memory.0 }
    }
}

/// Resolves `budget` to a size on this machine.
pub(crate) fn resolve(budget: Budget) -> Result<Bytes> {
    budget.resolve().map_err(|cause| {
        Error::new(ErrorKind::System, format_args!("{cause}: give the budget as a size"))
    })
}
