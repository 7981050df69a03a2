//! Memory that is mapped directly from the system, and returned to it when freed.
//!
//! A heap allocator may keep freed memory, and the kernel may make untouched pages resident to form
//! huge pages. Either would break a memory budget, so large buffers are mapped here, where both are
//! under control.

mod arena;
mod free_list;
#[cfg_attr(windows, path = "windows.rs")]
mod mapping;
mod pages;
mod regions;
mod slot;

/// The only synchronisation primitives that the arena and its slots use. `tests/interleavings` replaces
/// them with a model checker's versions.
mod sync {
    pub use std::sync::{Arc, Mutex, MutexGuard};
}

pub use arena::Arena;
pub use mapping::page_size;
pub use pages::Pages;
pub use slot::{Buffer, Lease, Slot};

/// The size of a transparent huge page where ordinary pages are 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

/// How much address space an arena maps at a time: small compared with a budget, large compared with a slot.
const REGION: usize = 32 * HUGE_PAGE;
