//! How much memory this machine has, as a process in a container sees it.

#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(target_vendor = "apple", path = "apple.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(
    not(any(target_os = "linux", target_os = "android", target_vendor = "apple", windows)),
    path = "other.rs"
)]
mod os;

use std::io;

use crate::Bytes;

/// The memory that a process could use: the lowest that the machine and any enclosing cgroup allow. For
/// an iOS app, `total` and `free` are capped at what it may still allocate before the system kills it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MachineMemory {
    /// The total memory.
    pub total: Bytes,
    /// The memory that is unused, or holds page cache that the system can reclaim.
    pub free: Bytes,
    /// The lowest limit of a cgroup above the process, if one is below the machine's memory.
    pub limit: Option<Bytes>,
}

impl MachineMemory {
    /// Queries the system's current memory.
    ///
    /// # Errors
    ///
    /// If the system does not report its memory.
    pub fn now() -> io::Result<Self> {
        os::memory()
            .ok_or_else(|| io::Error::other("the system does not say how much memory it has"))
    }

    /// Three quarters of the free memory, in whole mebibytes. The rest is left for other processes.
    pub(crate) fn safe_share(self) -> Bytes {
        Bytes::mib((self.free.0 / 4 * 3) >> 20)
    }
}
