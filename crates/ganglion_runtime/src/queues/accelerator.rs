//! An accelerator's options, and its status as other threads see it.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use ganglion_npu::{DenseBackend, Error, Provider};
use ganglion_plan::Plan;

use crate::notices::Notices;

type Opened = Result<Box<dyn DenseBackend>, Error>;

/// How to run the accelerator of a [`Plan::dense`]. Without one, none of this is used.
#[derive(Clone)]
#[non_exhaustive]
pub struct DenseOptions {
    /// Opens an NPU's back end, in place of the built-in one.
    pub backend: Option<Arc<dyn Fn(Provider) -> Opened + Send + Sync>>,
    /// Gives the accelerator this fixed share of the work that it could take, ignoring measured speeds. For a
    /// GPU, it is the share of the clusters that would have to be streamed, and the GPU gets all other work.
    pub share: Option<f32>,
    /// Replaces the measured duration of each kind of work, so that the CPU/NPU split runs on simulated time.
    pub clock: Option<Arc<dyn Fn(Timing) -> Duration + Send + Sync>>,
    /// How long to wait for the accelerator before treating it as hung.
    pub timeout: Duration,
    /// Which GPU to use.
    #[cfg(feature = "gpu")]
    pub gpu: ganglion_gpu::Options,
    /// Replaces a GPU's measured rates with simulated ones.
    #[cfg(feature = "gpu")]
    pub simulated_gpu_rates: Option<fn(ganglion_gpu::Rates) -> ganglion_gpu::Rates>,
    /// Receives the accelerator's status.
    pub status: Arc<DenseStatus>,
}

impl Default for DenseOptions {
    fn default() -> Self {
        Self {
            backend: None,
            share: None,
            clock: None,
            timeout: Duration::from_secs(10),
            #[cfg(feature = "gpu")]
            gpu: ganglion_gpu::Options::default(),
            #[cfg(feature = "gpu")]
            simulated_gpu_rates: None,
            status: Arc::default(),
        }
    }
}

impl fmt::Debug for DenseOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DenseOptions").field("share", &self.share).finish_non_exhaustive()
    }
}

/// A way of computing a layer's clusters. Each has its own measured speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkKind {
    /// On the CPU's dense queue.
    Dense,
    /// On the CPU's sparse queue, with the waits for flash.
    Sparse,
    /// On the accelerator, with weights that are resident in its sessions.
    Resident,
    /// On the accelerator, with the weights as inputs.
    Streamed,
}

impl WorkKind {
    /// In discriminant order.
    pub(super) const ALL: [Self; 4] = [Self::Dense, Self::Sparse, Self::Resident, Self::Streamed];
}

/// What one kind of work did in one layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The kind of work.
    pub kind: WorkKind,
    /// How many rows went through the layer.
    pub rows: usize,
    /// The number of (row, neuron) pairs. For the accelerator this includes padding and unneeded pairs.
    pub work: u64,
    /// The wall-clock time taken.
    pub time: Duration,
}

/// An accelerator's current status.
#[derive(Debug, Default)]
pub struct DenseStatus {
    warning: OnceLock<String>,
    pub(crate) notices: OnceLock<Notices>,
    failed: AtomicBool,
    hung: AtomicBool,
    holds_library: AtomicBool,
    needed: AtomicU64,
    accelerated: AtomicU64,
    #[cfg(feature = "gpu")]
    gpu_rates: OnceLock<ganglion_gpu::Rates>,
    #[cfg(feature = "gpu")]
    gpu_submissions: AtomicU64,
}

#[cfg(feature = "gpu")]
impl DenseStatus {
    /// What was measured of the GPU, if one was opened.
    pub fn gpu_rates(&self) -> Option<ganglion_gpu::Rates> {
        self.gpu_rates.get().copied()
    }

    /// How many times work has been submitted to it, as of the last step.
    pub fn gpu_submissions(&self) -> u64 {
        self.gpu_submissions.load(Relaxed)
    }

    pub(crate) fn set_gpu_rates(&self, rates: ganglion_gpu::Rates) {
        _ = self.gpu_rates.set(rates);
    }

    pub(crate) fn set_submissions(&self, count: u64) {
        self.gpu_submissions.store(count, Relaxed);
    }
}

impl DenseStatus {
    /// The notice that says why the CPU took over the accelerator's work, if it did. Only the first cause is kept.
    pub fn warning(&self) -> Option<&str> {
        self.warning.get().map(String::as_str)
    }

    /// Whether the accelerator's library has been loaded. It is never unloaded.
    pub fn holds_library(&self) -> bool {
        self.holds_library.load(Relaxed)
    }

    /// The accelerator's share of the work so far, from 0 to 1: of cluster work for an NPU, and of all matrix
    /// products for a GPU.
    pub fn share(&self) -> f64 {
        self.accelerated.load(Relaxed) as f64 / self.needed.load(Relaxed).max(1) as f64
    }

    /// Returns a failed accelerator's memory to the pool of `plan`. A hung accelerator keeps its memory.
    pub(crate) fn release(&self, plan: &mut Plan) {
        if !self.has_failed() || self.has_hung() {
            return;
        }
        if let Some(dense) = plan.dense.as_mut().filter(|_| !self.holds_library()) {
            dense.sessions += dense.library;
        }
        plan.settle_dense(0);
        (plan.dense, plan.widths.accelerated) = (None, false);
    }

    pub(super) fn hold_library(&self) {
        self.holds_library.store(true, Relaxed);
    }

    pub(super) fn note_hang(&self) {
        self.hung.store(true, Relaxed);
    }

    pub(super) fn has_hung(&self) -> bool {
        self.hung.load(Relaxed)
    }

    pub(crate) fn count(&self, accelerated: u64, needed: u64) {
        self.needed.fetch_add(needed, Relaxed);
        self.accelerated.fetch_add(accelerated, Relaxed);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Permanently disables the accelerator.
    pub(crate) fn fail(&self, cause: &str) {
        self.failed.store(true, Relaxed);
        self.warn(cause);
    }

    pub(super) fn warn(&self, cause: &str) {
        let warning =
            self.warning.get_or_init(|| format!("the CPU takes the accelerator's work: {cause}"));
        self.notices.get().into_iter().for_each(|notices| notices.say(warning));
    }
}
