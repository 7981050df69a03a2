//! How an accelerator is set up, and what can be seen of it from other threads.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use ganglion_npu::{DenseBackend, Error, Options, Provider};
use ganglion_plan::Plan;

use super::driver::guard;
use crate::notices::Notices;

type Opened = Result<Box<dyn DenseBackend>, Error>;

/// How to run the accelerator of a [`Plan::dense`]. Without one, none of this is used.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct DenseOptions {
    /// Opens a provider's back end, in place of the built-in one.
    pub backend: Option<Arc<dyn Fn(Provider) -> Opened + Send + Sync>>,
    /// Gives the accelerator this share of the work that it could take, whatever the rates.
    pub share: Option<f32>,
    /// Says how long work is to count as having taken, which puts the split on simulated time.
    pub clock: Option<Arc<dyn Fn(Timing) -> Duration + Send + Sync>>,
    /// Where the runtime reports.
    pub status: Arc<DenseStatus>,
}

impl DenseOptions {
    /// The outer error is a panic's.
    pub(super) fn open(&self, provider: Provider) -> Result<Opened, String> {
        let opened = guard(|| match &self.backend {
            Some(open) => open(provider),
            None => ganglion_npu::open(&Options::new(provider)),
        });
        let is_missing = matches!(
            opened,
            Ok(Err(Error::NotBuilt { .. } | Error::Library(_) | Error::Telemetry))
        );
        self.status.holds_library.fetch_or(!is_missing, Relaxed);
        opened
    }
}

impl fmt::Debug for DenseOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DenseOptions").field("share", &self.share).finish_non_exhaustive()
    }
}

/// A way in which a layer's clusters get computed. Each has rates of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkKind {
    /// On the CPU's dense queue.
    Dense,
    /// On the CPU's sparse queue, with the waits for flash.
    Sparse,
    /// On the accelerator, from its sessions.
    Resident,
    /// On the accelerator, with the weights as inputs.
    Streamed,
}

impl WorkKind {
    /// In the order of their numbers.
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
    /// Pairs of a row and a neuron. The accelerator's include those that are padding, or not needed.
    pub work: u64,
    /// What that took, on the wall's clock.
    pub time: Duration,
}

/// What has become of an accelerator.
#[derive(Debug, Default)]
pub struct DenseStatus {
    warning: OnceLock<String>,
    pub(super) notices: OnceLock<Notices>,
    failed: AtomicBool,
    holds_library: AtomicBool,
    needed: AtomicU64,
    accelerated: AtomicU64,
}

impl DenseStatus {
    /// Why the CPU has had to take its work, as a line for the user. There is only ever one.
    pub fn warning(&self) -> Option<&str> {
        self.warning.get().map(String::as_str)
    }

    /// Whether its library has been loaded, which is for good.
    pub fn holds_library(&self) -> bool {
        self.holds_library.load(Relaxed)
    }

    /// Its share of the needed pairs of a row and a neuron so far, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.accelerated.load(Relaxed) as f64 / self.needed.load(Relaxed).max(1) as f64
    }

    /// Gives the pool what `plan` set aside for an accelerator that has failed.
    pub(crate) fn release(&self, plan: &mut Plan) {
        if let Some(dense) = plan.dense.take_if(|_| self.has_failed()) {
            let freed = dense.sessions + if self.holds_library() { 0 } else { dense.library };
            plan.pool += freed;
            plan.tuning.cache.iter_mut().for_each(|cache| cache.0 += freed as u64);
            plan.widths.accelerated = false;
        }
    }

    pub(super) fn count(&self, accelerated: u64, needed: u64) {
        self.needed.fetch_add(needed, Relaxed);
        self.accelerated.fetch_add(accelerated, Relaxed);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Gives the accelerator up for good.
    pub(super) fn fail(&self, cause: &str) {
        self.failed.store(true, Relaxed);
        self.warn(cause);
    }

    pub(super) fn warn(&self, cause: &str) {
        let warning =
            self.warning.get_or_init(|| format!("the CPU takes the accelerator's work: {cause}"));
        self.notices.get().into_iter().for_each(|notices| notices.say(warning));
    }
}
