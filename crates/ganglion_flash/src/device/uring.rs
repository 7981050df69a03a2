//! The io_uring back end: one call starts a batch, and completions are read from shared memory.
//!
//! The ring is set up with no flags, on purpose. The kernel posts a completion from the thread that
//! submitted the read, and by default interrupts that thread to do so, whether it is computing or
//! asleep. `COOP_TASKRUN` and `DEFER_TASKRUN` would leave a poller waiting until that thread next
//! made a system call. No buffer is registered, since that would pin the arena's pages.

#![expect(unsafe_code, reason = "the kernel writes to a slot after the call that names it returns")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::thread;

use io_uring::{IoUring, Probe, opcode, types};
use rustix::io::Errno;

use super::{Device, Transfer};
use crate::retry::{MAX_RETRIES, RETRY_PAUSE, is_transient};
use crate::source::Source;

pub(super) struct Ring {
    ring: IoUring,
    sources: Arc<[Source]>,
    /// Transfers whose next piece has yet to be handed to the kernel.
    queued: VecDeque<Transfer>,
    /// Transfers with a piece in the ring, each at the index that the piece carries as its tag.
    started: Box<[Option<Transfer>]>,
    free_tags: Vec<usize>,
    /// The tags of the batch that is being flushed, in order.
    batch: Vec<usize>,
    finished: VecDeque<Transfer>,
    /// Set when the kernel rejected a batch. The ring then holds stale entries, and must never be
    /// entered again.
    broken: Option<Errno>,
}

impl Ring {
    pub fn new(sources: Arc<[Source]>, depth: usize) -> io::Result<Self> {
        let ring = IoUring::new(depth as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the kernel is too old"));
        }
        // A sandbox may allow a ring to be made, and not to be entered.
        ring.submit()?;
        Ok(Self {
            ring,
            sources,
            queued: VecDeque::with_capacity(depth),
            started: (0..depth).map(|_| None).collect(),
            free_tags: (0..depth).collect(),
            batch: Vec::with_capacity(depth),
            finished: VecDeque::with_capacity(depth),
            broken: None,
        })
    }

    /// Moves the queued transfers into the submission queue.
    fn fill_batch(&mut self) {
        let mut entries = self.ring.submission();
        self.batch.clear();
        while let Some(&tag) = self.free_tags.last()
            && let Some(mut transfer) = self.queued.pop_front()
        {
            let source = &self.sources[transfer.window()];
            let file = types::Fd(source.as_fd().as_raw_fd());
            let (offset, memory) = transfer.next_piece(source.piece_bytes());
            let read = opcode::Read::new(file, memory.as_mut_ptr(), memory.len() as u32);
            // SAFETY: The memory is the transfer's alone and does not move with it. The transfer
            // stays in `started`, untouched, until this entry completes or can never be consumed,
            // and `drop` waits for that with the file still open.
            if unsafe { entries.push(&read.offset(offset).build().user_data(tag as u64)) }.is_err()
            {
                self.queued.push_front(transfer);
                break;
            }
            self.started[tag] = Some(transfer);
            self.free_tags.pop();
            self.batch.push(tag);
        }
    }

    /// Has the kernel consume the submission queue, which nearly always takes one call.
    fn submit_batch(&mut self) -> io::Result<()> {
        let mut retries = 0;
        while !self.ring.submission().is_empty() {
            match self.ring.submit() {
                Ok(1..) => {}
                Err(error) if !is_transient(&error) => return Err(error),
                _ if retries == MAX_RETRIES => return Err(Errno::AGAIN.into()),
                _ => {
                    retries += 1;
                    thread::sleep(RETRY_PAUSE);
                }
            }
        }
        Ok(())
    }

    /// Takes back the part of the batch that the kernel did not consume, and gives up on the ring.
    fn abandon(&mut self, error: &io::Error) {
        self.broken = Some(Errno::from_io_error(error).unwrap_or(Errno::IO));
        let consumed = self.batch.len() - self.ring.submission().len();
        for tag in self.batch.drain(consumed..) {
            self.queued.extend(self.started[tag].take());
            self.free_tags.push(tag);
        }
    }

    /// Processes every completion. A transfer with more to read goes back into the queue.
    fn reap(&mut self) {
        for completion in self.ring.completion() {
            let tag = completion.user_data() as usize;
            let Some(mut transfer) = self.started[tag].take() else { continue };
            self.free_tags.push(tag);

            let (source, outcome) =
                (&self.sources[transfer.window()], outcome(completion.result()));
            if let Ok(count) = outcome {
                source.evict(transfer.position(), count);
            }
            transfer.advance(outcome, source.is_direct());
            let next = if transfer.is_finished() { &mut self.finished } else { &mut self.queued };
            next.push_back(transfer);
        }
    }

    /// Blocks until a completion may have come. Returns `false` at once if none ever will.
    fn await_completion(&mut self) -> bool {
        let busy = self.free_tags.len() < self.started.len();
        // Completions still arrive in a ring that cannot be entered.
        if busy && (self.broken.is_some() || self.ring.submit_and_wait(1).is_err()) {
            thread::sleep(RETRY_PAUSE);
        }
        busy
    }
}

impl Device for Ring {
    fn submit(&mut self, transfer: Transfer) {
        self.queued.push_back(transfer);
    }

    fn flush(&mut self) {
        if self.broken.is_none() && !self.queued.is_empty() {
            self.fill_batch();
            if let Err(error) = self.submit_batch() {
                self.abandon(&error);
            }
        }
        if let Some(errno) = self.broken {
            for mut transfer in self.queued.drain(..) {
                transfer.fail(errno.into());
                self.finished.push_back(transfer);
            }
        }
    }

    fn poll(&mut self) -> Option<Transfer> {
        let queued = self.queued.len();
        self.reap();
        if self.queued.len() > queued {
            self.flush();
        }
        self.finished.pop_front()
    }

    fn wait(&mut self) -> Option<Transfer> {
        loop {
            let transfer = self.poll();
            if transfer.is_some() || !self.await_completion() {
                return transfer;
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing a ring does not wait for its reads, which would land in released slots.
        while self.await_completion() {
            self.reap();
        }
    }
}

fn outcome(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| match Errno::from_raw_os_error(-result) {
        // When a thread exits, the reads that it submitted and that have not begun end with one
        // of these, depending on the kernel's version. Another thread can submit them again.
        Errno::CANCELED | Errno::FAULT => Errno::INTR.into(),
        errno => errno.into(),
    })
}
