//! What a runtime is set up with.

use std::sync::{Arc, Mutex};

use ganglion_flash::Options;
use ganglion_kernels::{Kernels, KvFormat};
use ganglion_model::ModelFile;
use ganglion_plan::{Census, Footprint};
use ganglion_trace::Recorder;

use crate::{
    DenseOptions, Error, Executor, FreeMemory, HeadWatcher, Interrupt, LiveStats, LoadWatcher,
    Notices, Observer, Policy, Record, Routing, Sticky, Verify, Workers, weights::Sparsity,
};

/// How a [`Runtime`](crate::Runtime) runs, beside what its [`Plan`](ganglion_plan::Plan) says.
/// Nothing here changes a result but sticky routing, and a predictor that is trained or replaced.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The instruction set.
    pub kernels: Kernels,
    /// What runs a layer's systems.
    pub executor: Executor,
    /// How flash is read. The depth of the queue is the plan's, whatever this says.
    pub flash: Options,
    /// Which reads of a cluster are compared with its checksum.
    pub verify: Verify,
    /// What is kept, and what is read when.
    pub policy: Policy,
    /// Where the clusters that each token needs are written down.
    pub record: Option<Record>,
    /// Whether to use a predictor that is not part of the reference model.
    pub trained_predictor: bool,
    /// How tokens choose their experts. The plan must be for the same.
    pub routing: Routing,
    /// Sees which neurons fire.
    pub observer: Option<Observer>,
    /// Sees the logits of the model's head, or its assistant's.
    pub head_watcher: Option<HeadWatcher>,
    /// Counts what a lone reply needs. It must have been made for the model, as it is read.
    pub census: Option<Arc<Mutex<Census>>>,
    /// How many sequences without an [`Owner`](crate::Owner) outlast the next request's arrival.
    pub kept_prompts: usize,
    /// Where KV caches are kept on flash, if they are.
    pub prompt_cache: Option<crate::PromptCacheOptions>,
    /// If it is given, the weights give way while the machine is short of memory.
    pub free_memory: Option<FreeMemory>,
    /// How the plan's accelerator is run.
    pub dense: DenseOptions,
    /// Where spans go.
    pub recorder: Recorder,
    /// Where lines for the user go.
    pub notices: Notices,
    /// Where figures go after each step.
    pub stats: LiveStats,
    /// The threads that help with the layers, which other runtimes may share.
    pub workers: Workers,
    /// Gets the attention of the thread that steps.
    pub interrupt: Interrupt,
    /// Whether the cache is filled before the runtime starts, and not [afterwards](crate::Runtime::fill).
    pub preload: bool,
    /// How much of a cache that has yet to fill may get its memory in a step that gives logits.
    pub most_new_bytes: usize,
    /// Follows the reading of the weights at the start.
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
    /// The same settings for another runtime, which reports apart from this one's.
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

    /// Refuses settings that no engine can run with.
    ///
    /// # Errors
    ///
    /// If the policy is only for a replay, or a setting of the routing is out of range.
    pub fn check_live(&self) -> Result<(), Error> {
        self.policy.check_live()?;
        self.routing.sticky().map_or(Ok(()), Sticky::check)
    }

    /// What the model of `file` takes with these settings, as the one that answers.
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
