//! A device for tests that completes reads out of order, even on storage that never would.
//!
//! Even a poll waits for all started transfers, and the random choice is made among transfers sorted by
//! offset. The completion order therefore depends only on the seed and the calls, not on the disk.

use super::{Device, Transfer};
use crate::random::Random;

pub(super) struct Shuffle {
    inner: Box<dyn Device>,
    random: Random,
    held: Vec<Transfer>,
    /// Whether the inner device has started all that it was given, so that it can be waited for.
    flushed: bool,
}

impl Shuffle {
    pub fn new(inner: Box<dyn Device>, depth: usize, seed: u64) -> Self {
        Self { inner, random: Random(seed), held: Vec::with_capacity(depth), flushed: true }
    }

    fn gather(&mut self) {
        while self.flushed
            && let Some(transfer) = self.inner.wait()
        {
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
        self.flushed = false;
        self.inner.submit(transfer);
    }

    fn flush(&mut self) {
        self.flushed = true;
        self.inner.flush();
    }

    fn poll(&mut self) -> Option<Transfer> {
        self.gather();
        if !self.held.is_empty() && self.random.below(3) > 0 { self.release() } else { None }
    }

    fn wait(&mut self) -> Option<Transfer> {
        self.gather();
        self.release()
    }

    fn late_reads(&self) -> u64 {
        self.inner.late_reads()
    }
}
