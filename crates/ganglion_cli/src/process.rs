//! The process's own memory, which `--memory` covers along with the engine's.

use std::fs;

use bevy_ganglion::Bytes;

/// What the process holds besides the engine: the pages of the binary and of the C library, the
/// main thread's stack, the kernel's tables for them, and the heap that a download leaves behind.
///
/// An unoptimised binary is several times the size.
pub const OWN_MEMORY: Bytes = Bytes::mib(if cfg!(debug_assertions) { 32 } else { 12 });

/// The most that has been resident, where the system says.
pub fn peak_resident() -> Option<u64> {
    status("VmHWM:")
}

/// What is resident now, where the system says.
pub fn resident() -> Option<u64> {
    status("VmRSS:")
}

/// Starts [`peak_resident`] again from what is resident now.
pub fn reset_peak() {
    _ = fs::write("/proc/self/clear_refs", "5");
}

fn status(key: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"))?;
    kib.trim().parse::<u64>().ok().map(|kib| kib << 10)
}

/// Keeps ONNX Runtime from sending usage data, unless the user has said that it may.
#[expect(unsafe_code, reason = "only the environment turns all of it off")]
pub fn forbid_telemetry() {
    if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "0") {
        // SAFETY: It is called before any other thread exists.
        unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    }
}

pub use heap::{keep_heap_small, release_heap};

/// The GNU allocator keeps freed memory, and keeps more after each large block that it frees.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the allocator's settings are C functions")]
mod heap {
    /// Has large blocks go back to the system as soon as they are freed.
    pub fn keep_heap_small() {
        // SAFETY: It takes no pointers, and is called before any other thread exists.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
    }

    /// Gives the heap's free pages back to the system.
    pub fn release_heap() {
        // SAFETY: It takes no pointers, is thread-safe, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}

/// Other allocators give freed memory back unasked.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod heap {
    pub fn keep_heap_small() {}

    pub fn release_heap() {}
}
