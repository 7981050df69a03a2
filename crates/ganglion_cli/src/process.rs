//! The process's own memory, which `--memory` covers along with the engine's.

use std::fs;

use bevy_ganglion::Bytes;

/// What the process holds besides the engine: the pages of the binary and of the C library, the
/// main thread's stack, the kernel's tables for them, and the heap that a download leaves behind.
///
/// Linux maps 16 to 21 MiB of those pages, depending on how the binary entered the page cache. An
/// unoptimised one is several times the size.
pub const OWN_MEMORY: Bytes = Bytes::mib(if cfg!(debug_assertions) { 40 } else { 22 });

/// The pages of the binary that only grammars touch: the compiler's, and the validator's.
pub const GRAMMAR_CODE: Bytes = Bytes::mib(if cfg!(debug_assertions) { 16 } else { 5 });
/// The pages of the binary that only the server touches.
pub const SERVER_CODE: Bytes = Bytes::mib(if cfg!(debug_assertions) { 8 } else { 2 });

/// [`OWN_MEMORY`], and what a command needs beyond that.
pub fn own_memory_with(more: impl IntoIterator<Item = Bytes>) -> Bytes {
    Bytes(more.into_iter().fold(OWN_MEMORY.0, |sum, part| sum.saturating_add(part.0)))
}

/// The peak resident memory in bytes, if the system reports it.
pub fn peak_resident() -> Option<u64> {
    Resident::ask().map(|resident| resident.peak)
}

/// The current resident memory in bytes, if the system reports it.
pub fn resident() -> Option<u64> {
    Resident::ask().map(|resident| resident.now)
}

/// Resets [`peak_resident`] to the current resident memory. This works only on Linux and Android.
pub fn reset_peak() {
    if cfg!(any(target_os = "linux", target_os = "android")) {
        _ = fs::write("/proc/self/clear_refs", "5");
    }
}

/// In bytes.
struct Resident {
    now: u64,
    peak: u64,
}

impl Resident {
    #[cfg(not(any(target_os = "macos", windows)))]
    fn ask() -> Option<Self> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let field = |key| {
            let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"))?;
            kib.trim().parse::<u64>().ok().map(|kib| kib << 10)
        };
        Some(Self { now: field("VmRSS:")?, peak: field("VmHWM:")? })
    }

    /// The footprint, which also counts what the system has compressed.
    #[cfg(target_os = "macos")]
    #[expect(unsafe_code, reason = "the standard library does not have this call")]
    fn ask() -> Option<Self> {
        // SAFETY: The structure is plain integers, and is the one that this version fills.
        let (status, usage) = unsafe {
            let mut usage = std::mem::zeroed::<libc::rusage_info_v4>();
            let out = (&raw mut usage).cast();
            (libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V4, out), usage)
        };
        let (now, peak) = (usage.ri_phys_footprint, usage.ri_lifetime_max_phys_footprint);
        (status == 0).then_some(Self { now, peak })
    }

    /// The working set.
    #[cfg(windows)]
    #[expect(unsafe_code, reason = "the standard library does not have this call")]
    fn ask() -> Option<Self> {
        use windows_sys::Win32::System::{
            ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS},
            Threading::GetCurrentProcess,
        };

        let mut counters = PROCESS_MEMORY_COUNTERS::default();
        let len = size_of_val(&counters) as u32;
        // SAFETY: The call writes at most `len` bytes.
        let status = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, len) };
        let (now, peak) = (counters.WorkingSetSize as u64, counters.PeakWorkingSetSize as u64);
        (status != 0).then_some(Self { now, peak })
    }
}

/// Keeps ONNX Runtime from sending usage data, unless the user has said that it may.
#[expect(unsafe_code, reason = "only the environment turns all of it off")]
pub fn forbid_telemetry() {
    if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "0") {
        // SAFETY: Only `main` calls this, before it has started any thread that could read it.
        unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    }
}

pub use heap::{keep_heap_small, release_heap};

/// The GNU allocator keeps freed memory, and keeps more after each large block that it frees.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the allocator's settings are C functions")]
mod heap {
    /// Makes the allocator return large blocks to the system as soon as they are freed.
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
