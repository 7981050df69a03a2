//! The I/O back ends, which take transfers and return them finished.
//!
//! A device can wrap another, as [`Shuffle`] and [`Simulated`] do, to change when its transfers complete.

mod shuffle;
mod simulated;
mod threads;
mod transfer;
#[cfg(target_os = "linux")]
mod uring;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use shuffle::Shuffle;
use simulated::Simulated;
use threads::Threads;
pub(crate) use transfer::Transfer;

use crate::source::Source;
use crate::{Backend, Fallback, Options};

/// Carries out transfers. A device never holds more of them than the depth that it was created with, so
/// it need not allocate after construction.
pub(crate) trait Device: Send + Sync {
    /// Queues a transfer.
    fn submit(&mut self, transfer: Transfer);

    /// Starts the queued transfers, in order.
    fn flush(&mut self);

    /// A finished transfer, if there is one.
    fn poll(&mut self) -> Option<Transfer>;

    /// Blocks until a transfer finishes, or returns `None` if there is none. The caller must have flushed.
    fn wait(&mut self) -> Option<Transfer>;

    /// How many transfers have completed later than a simulation called for.
    fn late_reads(&self) -> u64 {
        0
    }
}

/// Opens the device that `options` ask for, and returns it with the back end that was chosen. `sources`
/// has one entry per window.
pub(crate) fn open(
    sources: &Arc<[Source]>,
    options: &Options,
    fallbacks: &mut Vec<Fallback>,
) -> io::Result<(Box<dyn Device>, Backend)> {
    let ring = match options.backend {
        Backend::IoUring => Some(open_ring(sources, options.depth)?),
        // A buffered read is a copy, which io_uring would make on a thread that has other work.
        Backend::Auto if cfg!(target_os = "linux") && sources.iter().all(Source::is_direct) => {
            let ring = open_ring(sources, options.depth);
            ring.map_err(|cause| fallbacks.push(Fallback::Threads(cause))).ok()
        }
        Backend::Auto | Backend::Threads => None,
    };
    let (mut device, backend): (Box<dyn Device>, _) = match ring {
        Some(ring) => (ring, Backend::IoUring),
        None => (Box::new(Threads::new(sources, options)?), Backend::Threads),
    };
    if let Some(model) = options.simulate.clone() {
        device = Box::new(Simulated::new(device, options.depth, model, Instant::now()));
    }
    if let Some(seed) = options.shuffle {
        device = Box::new(Shuffle::new(device, options.depth, seed));
    }
    Ok((device, backend))
}

#[cfg(target_os = "linux")]
fn open_ring(sources: &Arc<[Source]>, depth: usize) -> io::Result<Box<dyn Device>> {
    Ok(Box::new(uring::Ring::new(Arc::clone(sources), depth)?))
}

#[cfg(not(target_os = "linux"))]
fn open_ring(_sources: &Arc<[Source]>, _depth: usize) -> io::Result<Box<dyn Device>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no io_uring"))
}
