//! A pass over the weights.
//!
//! Workers take turns to get the next job, then do it side by side. The calling thread flushes and
//! reports progress. Workers wait when it falls behind, and that bounds the dirty pages; their
//! number is bounded by the size of their buffers.

use std::{
    sync::{Mutex, mpsc},
    thread,
};

use super::{Conversion, Progress, partial::Partial};
use crate::{Cluster, Error, Result};

/// For all the workers' buffers, and the pages that each has just dirtied.
const WORKER_BYTES: usize = 6 << 20;

/// What workers may write while a flush is under way.
const BACKLOG_BYTES: usize = 4 << 20;

/// The peak memory of one job.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// In its worker's buffers.
    pub held: usize,
    /// In the page cache, until the next flush.
    pub written: usize,
}

impl Load {
    /// Of jobs that each make one of `clusters` whole, from as many bytes again.
    pub fn of_clusters<'a>(clusters: impl IntoIterator<Item = &'a Cluster>) -> Self {
        let written = clusters.into_iter().map(|it| it.extent.len as usize).max().unwrap_or(0);
        Self { held: 2 * written, written }
    }
}

pub(super) struct Pipeline<'a, 'c> {
    file: &'a Partial,
    conversion: Conversion<'c>,
    done: u64,
    total: u64,
}

impl<'a, 'c> Pipeline<'a, 'c> {
    /// Starts work that comes to `total` bytes.
    pub fn start(file: &'a Partial, conversion: Conversion<'c>, total: u64) -> Result<Self> {
        Self::resume(file, conversion, Progress { done: 0, total })
    }

    pub fn resume(file: &'a Partial, mut conversion: Conversion<'c>, at: Progress) -> Result<Self> {
        let Progress { done, total } = at;
        conversion.report(done, total)?;
        Ok(Self { file, conversion, done, total })
    }

    pub fn progress(&self) -> Progress {
        Progress { done: self.done, total: self.total }
    }

    /// Counts `bytes` as done.
    pub fn advance(&mut self, bytes: u64) -> Result<()> {
        self.done += bytes;
        self.file.flush_if_due()?;
        self.conversion.report(self.done, self.total)
    }

    /// Calls `work` on each job with a worker's buffers. It returns the bytes that it has done.
    pub fn each<T, B: Default>(
        &mut self,
        load: Load,
        jobs: impl Iterator<Item = T> + Send,
        work: impl Fn(&mut B, T) -> Result<u64> + Sync,
    ) -> Result<()> {
        let jobs = Mutex::new(jobs);
        self.run(load, |buffers| {
            let job = jobs.lock().ok()?.next()?;
            Some(work(buffers, job))
        })
    }

    /// As [`each`](Self::each), with a `step` that finds its own job, or returns `None`.
    pub fn run<B: Default>(
        &mut self,
        load: Load,
        step: impl Fn(&mut B) -> Option<Result<u64>> + Sync,
    ) -> Result<()> {
        // One more than was asked for, since one is always waiting to read.
        let affordable = WORKER_BYTES / (load.held + load.written).max(1);
        let workers = self.conversion.threads.saturating_add(1).min(affordable).max(1);
        let work = |done: &mpsc::SyncSender<Result<u64>>| {
            let mut buffers = B::default();
            // Sending fails once the calling thread has given up.
            while step(&mut buffers).is_some_and(|outcome| done.send(outcome).is_ok()) {}
        };

        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(BACKLOG_BYTES / load.written.max(4096));
            for _ in 0..workers {
                let (work, sender) = (&work, sender.clone());
                thread::Builder::new()
                    .name("ganglion-convert".to_owned())
                    .spawn_scoped(scope, move || work(&sender))
                    .map_err(Error::io("start a thread to write", self.file.name()))?;
            }
            drop(sender);
            receiver.into_iter().try_for_each(|outcome| self.advance(outcome?))
        })
    }
}

/// Gives `buffer` a length, and no more room than the longest that it has had.
pub(super) fn sized<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.reserve_exact(len.saturating_sub(buffer.len()));
    buffer.resize(len, T::default());
    buffer
}
