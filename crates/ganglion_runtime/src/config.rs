//! A runtime's configuration.

use std::sync::{Arc, Mutex};

use ganglion_flash::Options;
use ganglion_kernels::{Kernels, KvFormat};
use ganglion_model::ModelFile;
use ganglion_plan::{ActivationRecorder, Footprint};
use ganglion_trace::Recorder;

use crate::{
    DenseOptions, Error, Executor, FreeMemory, HeadWatcher, Interrupt, LiveStats, LoadWatcher,
    Notices, Observer, Policy, Record, Routing, Sticky, Verify, Workers, weights::Sparsity,
};

/// The settings of a [`Runtime`](crate::Runtime) that are not in its [`Plan`](ganglion_plan::Plan). Only
/// sticky routing and a trained or replaced predictor change the model's output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The instruction set.
    pub kernels: Kernels,
    /// The executor that runs a layer's systems.
    pub executor: Executor,
    /// How flash is read. The queue depth here is ignored in favour of the plan's.
    pub flash: Options,
    /// Which reads of a cluster are compared with its checksum.
    pub verify: Verify,
    /// The caching and prefetching policy.
    pub policy: Policy,
    /// Where to record which clusters each token needs.
    pub record: Option<Record>,
    /// Whether to use a predictor that is not part of the reference model.
    pub trained_predictor: bool,
    /// How tokens choose their experts. The plan must have been made for the same routing.
    pub routing: Routing,
    /// A callback that is told which neurons fire.
    pub observer: Option<Observer>,
    /// A callback that is given the logits of the model's MTP head or assistant.
    pub head_watcher: Option<HeadWatcher>,
    /// Collects statistics of single-reply decoding for the planner. It must have been created for this model
    /// and its way of being read.
    pub census: Option<Arc<Mutex<ActivationRecorder>>>,
    /// How many finished sequences without an [`Owner`](crate::Owner) are kept after the next request arrives.
    pub kept_prompts: usize,
    /// The on-disk cache of KV caches, if there is one.
    pub prompt_cache: Option<crate::PromptCacheOptions>,
    /// If set, the weight cache shrinks while this reports that the machine is short of memory.
    pub free_memory: Option<FreeMemory>,
    /// How the plan's accelerator is run.
    pub dense: DenseOptions,
    /// Receives trace spans.
    pub recorder: Recorder,
    /// Receives notices for the user.
    pub notices: Notices,
    /// Receives statistics after each step.
    pub stats: LiveStats,
    /// The worker threads, which other runtimes may share.
    pub workers: Workers,
    /// Lets another thread interrupt the current step.
    pub interrupt: Interrupt,
    /// Whether the cache is filled before the runtime starts, and not [afterwards](crate::Runtime::fill).
    pub preload: bool,
    /// The maximum new memory that a cache which is still filling may take in a step that produces logits.
    pub most_new_bytes: usize,
    /// A progress callback for the initial reading of weights.
    pub on_load: Option<LoadWatcher>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            flash: Options::default(),
            kept_prompts: 0,
            prompt_cache: None,
            free_memory: None,
            kernels: Kernels::detect(),
            executor: Executor::default(),
            verify: Verify::default(),
            policy: Policy::default(),
            record: None,
            trained_predictor: false,
            routing: Routing::Exact,
            observer: None,
            head_watcher: None,
            census: None,
            dense: DenseOptions::default(),
            recorder: Recorder::off(),
            notices: Notices::default(),
            stats: LiveStats::default(),
            workers: Workers::default(),
            interrupt: Interrupt::default(),
            preload: false,
            most_new_bytes: 1 << 30,
            on_load: None,
        }
    }
}

impl Config {
    /// A copy of these settings for another runtime, which reports separately from this one.
    #[must_use]
    pub fn for_another_runtime(&self) -> Self {
        Self {
            dense: DenseOptions { status: Arc::default(), ..self.dense.clone() },
            notices: Notices::default(),
            stats: LiveStats::default(),
            interrupt: Interrupt::default(),
            ..self.clone()
        }
    }

    /// Checks that a live engine can run with these settings.
    ///
    /// # Errors
    ///
    /// If the policy is only for a replay, or a setting of the routing is out of range.
    pub fn check_live(&self) -> Result<(), Error> {
        self.policy.check_live()?;
        self.routing.sticky().map_or(Ok(()), Sticky::check)
    }

    /// The memory footprint of `file` as the main model, with these settings.
    pub fn footprint(&self, file: &dyn ModelFile, kv: KvFormat) -> Footprint {
        let architecture = &file.manifest().architecture;
        Footprint::of_file(file, kv).keeping_routes(architecture, self.routing != Routing::Exact)
    }

    /// Whether `file` has a trained predictor that would be used.
    pub fn uses_trained_predictor(&self, file: &dyn ModelFile) -> bool {
        let mut layers = file.manifest().architecture.layers.iter();
        self.trained_predictor && layers.any(|it| it.ffn.predictor.is_some_and(|it| it.trained))
    }

    /// Whether the model of `file` would be read and cached neuron by neuron.
    pub fn reads_neurons(&self, file: &dyn ModelFile) -> bool {
        Sparsity::of(file.manifest(), self.trained_predictor) == Sparsity::Predicted
    }
}
