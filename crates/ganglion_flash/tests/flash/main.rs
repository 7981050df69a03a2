//! The crate as its users see it, against real files.

mod accounting;
mod allocation;
#[cfg(target_os = "linux")]
mod fallbacks;
mod queue;
mod reading;
mod replacing;
#[cfg(target_os = "linux")]
mod residency;
mod slots;
mod support;
mod windows;
