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

/// The memory that a process could use: the least that the machine and any cgroup above it allow.
/// For an iOS app, both figures are at most what it may still take before the system ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MachineMemory {
    /// All there is.
    pub total: Bytes,
    /// What is unused, or holds page cache that the system would give up.
    pub free: Bytes,
    /// The lowest limit of a cgroup above the process, if one is below the machine's memory.
    pub limit: Option<Bytes>,
}

impl MachineMemory {
    /// Asks the system.
    ///
    /// # Errors
    ///
    /// If it does not say.
    pub fn now() -> io::Result<Self> {
        os::memory()
            .ok_or_else(|| io::Error::other("the system does not say how much memory it has"))
    }

    /// Three quarters of what is free, in whole mebibytes. The rest is for everyone else.
    pub(crate) fn safe_share(self) -> Bytes {
        Bytes::mib((self.free.0 / 4 * 3) >> 20)
    }
}
