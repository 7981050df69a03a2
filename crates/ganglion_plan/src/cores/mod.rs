//! The kinds of core that a machine has, and which threads go on which.
//!
//! A phone's cores differ threefold in speed. Compute goes on the big and middle ones, and all
//! reads are issued from one core, since flash is slower when several issue them.

#[cfg(any(windows, test))]
mod cpu_sets;
#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(target_vendor = "apple", path = "apple.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(
    not(any(target_os = "linux", target_os = "android", target_vendor = "apple", windows)),
    path = "other.rs"
)]
mod os;
#[cfg(any(target_vendor = "apple", test))]
mod perf_levels;
mod placement;
mod sysfs;

use std::{num::NonZero, path::Path, thread};

pub use placement::{Placement, inherit_yield, yield_to_host};

/// Cores of about one speed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CoreClass {
    /// How many there are.
    pub count: usize,
    /// The CPU numbers to pin threads to, fastest first, or empty if threads are not pinned. On Windows
    /// they are the ids of CPU sets.
    pub cpus: Vec<usize>,
    /// An estimate of their speed, as a share of the fastest class's.
    pub speed: f64,
    /// Whether these are efficiency (little) cores, which get no compute threads by default.
    pub is_little: bool,
}

/// The cores that this process may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores {
    /// At least one, fastest first.
    classes: Vec<CoreClass>,
    /// How many may be busy at once.
    quota: usize,
}

impl Cores {
    /// Detects the cores, respecting the calling thread's affinity mask and its cgroup's CPU quota. If
    /// the system gives no topology, the cores are assumed to be uniform.
    pub fn detect() -> Self {
        let quota = thread::available_parallelism().map_or(1, NonZero::get);
        os::detect().unwrap_or_else(|| Self::uniform(quota)).with_quota(quota)
    }

    /// The `allowed` cores that are online, as described under `root`, which on Linux and Android
    /// is `/sys/devices/system/cpu`.
    pub fn from_sysfs(root: impl AsRef<Path>, allowed: impl IntoIterator<Item = usize>) -> Self {
        sysfs::read(root.as_ref(), allowed.into_iter().collect())
    }

    /// `count` cores that are all alike, or one if that is zero.
    pub fn uniform(count: usize) -> Self {
        let count = count.max(1);
        let class = CoreClass { count, cpus: Vec::new(), speed: 1.0, is_little: false };
        Self { classes: vec![class], quota: count }
    }

    /// The same cores, of which only `quota` may be busy at once.
    pub fn with_quota(self, quota: usize) -> Self {
        Self { quota: quota.clamp(1, self.quota), ..self }
    }

    /// The classes, fastest first. A uniform machine has one.
    pub fn classes(&self) -> &[CoreClass] {
        &self.classes
    }

    /// How many may be busy at once.
    pub fn count(&self) -> usize {
        self.quota
    }

    /// How many threads should compute: one for each big and middle core, within the quota.
    pub fn default_threads(&self) -> usize {
        let classes = self.classes.iter().filter(|class| !class.is_little);
        classes.map(|class| class.count).sum::<usize>().clamp(1, self.quota)
    }

    /// Decides where `threads` compute threads and the reader threads should run.
    pub fn place(&self, threads: usize) -> Placement {
        Placement::new(&self.classes, threads)
    }

    fn of_classes(classes: Vec<CoreClass>) -> Self {
        let quota = classes.iter().map(|class| class.count).sum();
        if classes.len() > 1 { Self { classes, quota } } else { Self::uniform(quota) }
    }
}
