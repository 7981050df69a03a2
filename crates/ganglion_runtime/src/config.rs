//! What a runtime is set up with.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use ganglion_flash::Options;
use ganglion_kernels::Kernels;
use ganglion_model::Pack;
use ganglion_plan::Census;
use ganglion_trace::Recorder;

use crate::{DenseOptions, Executor, FreeMemory, Observer, Policy, Record, neurons::Sparsity};

/// How a [`Runtime`](crate::Runtime) runs, beside what its [`Plan`](ganglion_plan::Plan) says.
/// Nothing here changes a result but a predictor that is trained or replaced.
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
    /// Sees which neurons fire.
    pub observer: Option<Observer>,
    /// Counts what a lone reply needs. It must have been made for the model, as it is read.
    pub census: Option<Arc<Mutex<Census>>>,
    /// How many sequences without an [`Owner`](crate::Owner) outlast the next request's arrival.
    pub kept_prompts: usize,
    /// If it is given, the cache shrinks while the machine is short of memory.
    pub free_memory: Option<FreeMemory>,
    /// How the plan's accelerator is run.
    pub dense: DenseOptions,
    /// Where spans go.
    pub recorder: Recorder,
    /// Gets the attention of the thread that steps.
    pub interrupt: Interrupt,
    /// Follows the reading of the weights at the start.
    pub on_load: Option<LoadWatcher>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            flash: Options::default(),
            kept_prompts: 0,
            free_memory: None,
            kernels: Kernels::detect(),
            executor: Executor::default(),
            verify: Verify::default(),
            policy: Policy::default(),
            record: None,
            trained_predictor: false,
            observer: None,
            census: None,
            dense: DenseOptions::default(),
            recorder: Recorder::off(),
            interrupt: Interrupt::default(),
            on_load: None,
        }
    }
}

impl Config {
    /// Whether `pack` has a trained predictor that would be used.
    pub fn uses_trained_predictor(&self, pack: &Pack) -> bool {
        let mut layers = pack.manifest().architecture.layers.iter();
        self.trained_predictor && layers.any(|it| it.ffn.predictor.is_some_and(|it| it.trained))
    }

    /// Whether the model of `pack` would be read and cached neuron by neuron.
    pub fn reads_neurons(&self, pack: &Pack) -> bool {
        Sparsity::of(pack.manifest(), self) == Sparsity::Predicted
    }
}

/// Which reads of a whole cluster are compared with its checksum, once the model has been loaded.
/// What is read in loading, and every single neuron and embedding, is checked whatever this says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// Each cluster's first, and every one after the pack's file has been written to.
    #[default]
    FirstRead,
    /// All, for storage that may give other bytes the second time and report nothing.
    EveryRead,
    /// None, for measuring what the checks cost. A damaged pack then gives wrong text.
    Never,
}

/// A flag with which any thread can make the step under way give up within a layer. Its rows are
/// computed again by a later one.
#[derive(Clone, Debug, Default)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    holds: Arc<AtomicUsize>,
}

/// Keeps an [`Interrupt`] raised until it is dropped.
#[derive(Debug)]
pub struct Hold(Arc<AtomicUsize>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Interrupt {
    /// Raises the flag, until the end of this step or the next. Whatever the stepping thread is to
    /// attend to should be sent to it first.
    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
    }

    /// Has every step give up for a short while, on behalf of something that cannot be sent yet.
    pub fn hold(&self) -> Hold {
        self.holds.fetch_add(1, Ordering::Relaxed);
        Hold(Arc::clone(&self.holds))
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed) || self.holds.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn lower(&self) {
        self.raised.swap(false, Ordering::SeqCst);
    }
}

/// A function that is told how many bytes of a model have been read, and of how many. It returns
/// whether to go on.
#[derive(Clone)]
pub struct LoadWatcher(pub(crate) Arc<dyn Fn(u64, u64) -> bool + Send + Sync>);

impl LoadWatcher {
    /// Wraps `watch`, which is called on the thread that loads.
    pub fn new(watch: impl Fn(u64, u64) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(watch))
    }
}

impl fmt::Debug for LoadWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadWatcher").finish_non_exhaustive()
    }
}
