//! The portable back end: a few reader threads make blocking reads, so that the caller need not block.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::{Device, Transfer};
use crate::Options;
use crate::source::Source;

const STACK_BYTES: usize = 64 << 10;

pub(super) struct Threads {
    queued: Vec<Transfer>,
    /// Transfers that were sent to the readers and have not been taken back.
    outstanding: usize,
    /// Both channels have room for the whole depth, so sending never blocks.
    work: Sender<Transfer>,
    finished: Receiver<Transfer>,
    /// Dropped after the channels, whose closing is what tells the readers to stop.
    _readers: Vec<Reader>,
}

impl Threads {
    pub fn new(sources: &Arc<[Source]>, options: &Options) -> io::Result<Self> {
        let &Options { depth, readers: count, reader_core: core, .. } = options;
        // Declared first so that, on an early return too, it is dropped after the channels.
        let mut readers = Vec::with_capacity(count);
        let (work, inbox) = bounded(depth);
        let (outbox, finished) = bounded(depth);
        for index in 0..count {
            let sources = Source::for_another_reader(sources)?;
            readers.push(Reader::spawn(index, core, sources, inbox.clone(), outbox.clone())?);
        }
        let queued = Vec::with_capacity(depth);
        Ok(Self { queued, outstanding: 0, work, finished, _readers: readers })
    }
}

impl Device for Threads {
    fn submit(&mut self, transfer: Transfer) {
        self.queued.push(transfer);
    }

    fn flush(&mut self) {
        for transfer in self.queued.drain(..) {
            self.outstanding += usize::from(self.work.send(transfer).is_ok());
        }
    }

    fn poll(&mut self) -> Option<Transfer> {
        self.finished.try_recv().ok().inspect(|_| self.outstanding -= 1)
    }

    fn wait(&mut self) -> Option<Transfer> {
        self.outstanding = self.outstanding.checked_sub(1)?;
        self.finished.recv().ok()
    }
}

/// A thread that sleeps until there is a transfer to carry out. Dropping it joins the thread.
struct Reader(Option<JoinHandle<()>>);

impl Reader {
    fn spawn(
        index: usize,
        core: Option<usize>,
        sources: Arc<[Source]>,
        inbox: Receiver<Transfer>,
        outbox: Sender<Transfer>,
    ) -> io::Result<Self> {
        let builder = thread::Builder::new().name(format!("flash reader {index}"));
        let thread = builder.stack_size(STACK_BYTES).spawn(move || {
            if let Some(core) = core {
                keep_to(core);
            }
            for mut transfer in inbox {
                while !transfer.is_finished() {
                    let source = &sources[transfer.window()];
                    let (offset, memory) = transfer.next_piece(source.piece_bytes());
                    let outcome = source.read_at(offset, memory);
                    transfer.advance(outcome, source.is_direct());
                }
                if outbox.send(transfer).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self(Some(thread)))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        _ = self.0.take().map(JoinHandle::join);
    }
}

/// Pins the calling thread to `core`. A failure is ignored, since an unpinned thread can still read.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn keep_to(core: usize) {
    use rustix::thread::{CpuSet, sched_setaffinity};

    if core < CpuSet::MAX_CPU {
        let mut cores = CpuSet::new();
        cores.set(core);
        _ = sched_setaffinity(None, &cores);
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn keep_to(_core: usize) {}
