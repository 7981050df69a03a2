//! Memory that comes from the system and really goes back to it.
//!
//! An allocator may keep what is freed, and the kernel may fill in what was never touched. A budget
//! can rely on neither, so large buffers are mapped here, where both are under control.

mod arena;
mod free_list;
#[cfg_attr(windows, path = "windows.rs")]
mod mapping;
mod pages;
mod regions;
mod slot;

/// All that the arena and its slots synchronise through. `tests/interleavings` compiles them over a
/// model checker's versions of these.
mod sync {
    pub use std::sync::{Arc, Mutex, MutexGuard};
}

pub use arena::Arena;
pub use mapping::page_size;
pub use pages::Pages;
pub use slot::{Buffer, Lease, Slot};

/// The size of a transparent huge page where ordinary pages are 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

/// How much address space an arena maps at a time: little beside a budget, and much beside a slot.
const REGION: usize = 32 * HUGE_PAGE;
