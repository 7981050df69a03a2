//! macOS and iOS: the kernel's counts of pages, and what an iOS app may still take.

#![expect(unsafe_code, reason = "neither the standard library nor rustix has these calls")]

use super::{Bytes, MachineMemory};

// SAFETY: These are their signatures in `<mach/mach_init.h>` and, from iOS 13, in `<os/proc.h>`.
// They have no preconditions.
unsafe extern "C" {
    safe fn mach_host_self() -> libc::mach_port_t;
    #[cfg(target_os = "ios")]
    safe fn os_proc_available_memory() -> usize;
}

pub fn memory() -> Option<MachineMemory> {
    let bytes = |pages: u64| Bytes(pages * ganglion_flash::page_size() as u64);
    // SAFETY: The call takes a plain value.
    let total = bytes(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }.try_into().ok()?);

    // The system makes room for the app in front, so what is free now is no bound. A process that
    // is not an app has no such limit, and is told zero.
    #[cfg(target_os = "ios")]
    if let left @ 1.. = os_proc_available_memory() {
        let left = Bytes::from(left).min(total);
        return Some(MachineMemory { total: left, free: left, limit: None });
    }

    let pages = page_counts()?;
    // Pages that were read ahead are counted both as free and as belonging to files.
    let unused = pages.free_count.saturating_sub(pages.speculative_count);
    let free = [unused, pages.external_page_count, pages.purgeable_count].map(u64::from);
    Some(MachineMemory { total, free: bytes(free.iter().sum()).min(total), limit: None })
}

fn page_counts() -> Option<libc::vm_statistics64> {
    let mut words = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: The structure is plain integers, and has room for the `words` that may be written.
    unsafe {
        let mut counts = std::mem::zeroed::<libc::vm_statistics64>();
        let out = (&raw mut counts).cast();
        let status =
            libc::host_statistics64(mach_host_self(), libc::HOST_VM_INFO64, out, &mut words);
        (status == libc::KERN_SUCCESS).then_some(counts)
    }
}
