//! A device that lands reads out of order, even on storage that never would.
//!
//! Nothing is released until all that was started has finished, and the choice is made among
//! transfers sorted by offset, so the order follows from the seed and the calls, not from the disk.

use super::{Device, Transfer};
use crate::random::Random;

pub(super) struct Shuffle {
    inner: Box<dyn Device>,
    random: Random,
    held: Vec<Transfer>,
    /// Transfers that the inner device has, and how many of them await a flush.
    inside: usize,
    queued: usize,
}

impl Shuffle {
    pub fn new(inner: Box<dyn Device>, depth: usize, seed: u64) -> Self {
        Self { inner, random: Random(seed), held: Vec::with_capacity(depth), inside: 0, queued: 0 }
    }

    fn gather(&mut self, next: fn(&mut dyn Device) -> Option<Transfer>) {
        while let Some(transfer) = next(self.inner.as_mut()) {
            self.inside -= 1;
            self.held.push(transfer);
        }
    }

    fn release(&mut self) -> Option<Transfer> {
        self.held.sort_unstable_by_key(|transfer| (transfer.window(), transfer.position()));
        let last = self.held.len().checked_sub(1)?;
        let index = self.random.below(last as u64 + 1);
        Some(self.held.swap_remove(index as usize))
    }
}

impl Device for Shuffle {
    fn submit(&mut self, transfer: Transfer) {
        self.inside += 1;
        self.queued += 1;
        self.inner.submit(transfer);
    }

    fn flush(&mut self) {
        self.queued = 0;
        self.inner.flush();
    }

    fn poll(&mut self) -> Option<Transfer> {
        self.gather(|inner| inner.poll());
        let ready = self.inside <= self.queued && !self.held.is_empty();
        if ready && self.random.below(3) > 0 { self.release() } else { None }
    }

    fn wait(&mut self) -> Option<Transfer> {
        self.gather(|inner| inner.wait());
        self.release()
    }

    fn late_reads(&self) -> u64 {
        self.inner.late_reads()
    }
}
