//! The public read queue. It validates each read and passes it to a back end (a `Device`).

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use crate::device::{self, Device, Transfer};
use crate::gather::Gather;
use crate::source::Source;
use crate::stamp::{Change, ChangeDetector};
use crate::window::Windows;
use crate::{
    ALIGN, Backend, Fallback, FileStamp, Landed, Options, Part, Read, Refusal, Refused, Slot,
    page_size,
};

const MAX_DEPTH: usize = 4096;
/// The number of parts per gather that `waiting` is preallocated for.
const USUAL_PARTS: usize = 3;

/// The slot capacity needed to read `len` bytes from a file offset that is a multiple of [`ALIGN`].
pub fn slot_bytes(len: usize) -> usize {
    len.checked_next_multiple_of(page_size()).unwrap_or(usize::MAX)
}

/// Asynchronous reads from a window (a byte range) of a file, or from several concatenated windows.
///
/// [`submit`](Self::submit) some reads, [`flush`](Self::flush) them, and take them back from
/// [`poll`](Self::poll) or [`wait`](Self::wait) in whatever order they complete. Each call may come
/// from a different thread. Dropping a `Flash` waits for the reads that the device has begun.
pub struct Flash {
    device: Box<dyn Device>,
    windows: Arc<Windows>,
    /// One for each window.
    sources: Arc<[Source]>,
    /// One for each window.
    detectors: Vec<ChangeDetector>,
    generation: u64,
    depth: usize,
    in_flight: usize,
    /// The gathers in progress, with one entry for each read that may be in flight.
    gathers: Vec<Option<Gather>>,
    /// How many transfers the device has, which is never more than the depth.
    started: usize,
    /// Transfers that wait for room in the device's queue.
    waiting: VecDeque<Transfer>,
    bytes_read: u64,
    backend: Backend,
    direct: bool,
    page_cache_bytes: usize,
    fallbacks: Vec<Fallback>,
}

impl Flash {
    /// Opens the `len` bytes of `file` that start at `offset`, which needs no alignment.
    ///
    /// The file is reopened where the system allows it, so the caller's handle keeps its flags and may
    /// be closed.
    pub fn open(file: &File, offset: u64, len: u64, options: Options) -> io::Result<Self> {
        Self::open_windows([(file, offset, len)], options)
    }

    /// Opens several windows, each as [`open`](Self::open) does, and reads them as if they were
    /// concatenated. A read may span any number of them.
    pub fn open_windows<'a>(
        windows: impl IntoIterator<Item = (&'a File, u64, u64)>,
        options: Options,
    ) -> io::Result<Self> {
        let files: Vec<_> = windows.into_iter().collect();
        if files.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "there is no file to read"));
        }
        let windows = Windows::new(files.iter().map(|&(_, offset, len)| (offset, len)));
        let depth = options.depth.clamp(1, MAX_DEPTH);
        let options = Options { depth, readers: options.readers.clamp(1, depth), ..options };

        let (mut sources, mut refusal) = (Vec::new(), None);
        for (index, (file, offset, len)) in files.into_iter().enumerate() {
            let (size, end) = (file.metadata()?.len(), offset.saturating_add(len));
            if end > size {
                let file = windows.name(index);
                let message = format!("{file} is truncated: it has {size} bytes, and needs {end}");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            let mut source = Source::buffered(file)?;
            if options.direct {
                match source.to_direct(offset) {
                    Ok(direct) => source = direct,
                    Err(cause) => _ = refusal.get_or_insert(cause),
                }
            }
            sources.push(source);
        }
        let sources: Arc<[Source]> = sources.into();
        let mut fallbacks = Vec::from_iter(refusal.map(Fallback::Buffered));
        let (device, backend) = device::open(&sources, &options, &mut fallbacks)?;
        let at_once = if backend == Backend::Threads { options.readers } else { depth };
        let cached = sources.iter().map(Source::page_cache_bytes).max().unwrap_or(0);
        let now = SystemTime::now();

        Ok(Self {
            detectors: sources.iter().map(|it| ChangeDetector::new(now, it.stamp())).collect(),
            generation: 0,
            device,
            windows: Arc::new(windows),
            depth,
            in_flight: 0,
            gathers: (0..depth).map(|_| None).collect(),
            started: 0,
            waiting: VecDeque::with_capacity(USUAL_PARTS * depth),
            bytes_read: 0,
            backend,
            direct: sources.iter().all(Source::is_direct),
            page_cache_bytes: at_once * cached,
            fallbacks,
            sources,
        })
    }

    /// The slot capacity needed to read `len` bytes from a window offset that is a multiple of [`ALIGN`].
    pub fn slot_bytes(&self, len: usize) -> usize {
        slot_bytes(len.saturating_add(self.windows.margin()))
    }

    /// The slot capacity needed to read `len` bytes at `offset` in the window. It is never more than
    /// [`slot_bytes`] of `len` + [`ALIGN`].
    pub fn slot_bytes_at(&self, offset: u64, len: usize) -> usize {
        slot_bytes(len.saturating_add(self.windows.lead(offset, len).unwrap_or(ALIGN)))
    }

    /// Queues a read, to be started by the next [`flush`](Self::flush).
    pub fn submit(&mut self, read: Read) -> Result<(), Refused> {
        if let Err(reason) = self.check(&read) {
            return Err(Refused { read, reason });
        }
        let Read { id, offset, len, slot } = read;
        let buffer = slot.into_buffer().map_err(|slot| Refused {
            read: Read { id, offset, len, slot },
            reason: Refusal::Leased,
        })?;
        self.queue(Transfer::new(id, Arc::clone(&self.windows), offset, len, buffer));
        self.in_flight += 1;
        Ok(())
    }

    /// Queues a read of several ranges into one slot. `parts` must be sorted by their position in `slot`.
    ///
    /// The read completes when all parts have. The slot's [bytes](Slot::bytes) are then empty, and the
    /// caller reaches the data through [`Slot::rewrite`].
    ///
    /// # Panics
    ///
    /// If `parts` is empty or overlaps, the slot is leased or too small, or the queue is full.
    pub fn gather(&mut self, id: u64, slot: Slot, parts: impl Iterator<Item = Part>) {
        assert!(self.in_flight < self.depth, "{}", Refusal::QueueFull);
        let number = self.gathers.iter().take_while(|place| place.is_some()).count();
        let rest = slot.into_buffer().expect("a slot that is read into is not leased");
        let mut gather = Gather { id, rest, parts_left: 0, result: Ok(()) };
        for part in parts {
            let (windows, buffer) = (Arc::clone(&self.windows), gather.rest.split_off(part.room()));
            let mut transfer = Transfer::new(number as u64, windows, part.offset, part.len, buffer);
            transfer.is_part = true;
            self.queue(transfer);
            gather.parts_left += 1;
        }
        assert!(gather.parts_left > 0, "a gather has a part");
        self.gathers[number] = Some(gather);
        self.in_flight += 1;
    }

    /// How many bytes of alignment padding precede window offset `offset`: its file offset modulo [`ALIGN`].
    pub fn lead(&self, offset: u64) -> usize {
        self.windows.locate(offset).lead()
    }

    /// Starts the queued reads, together and in order, so that the kernel can merge adjacent ones. A
    /// read that cannot be started completes with the error.
    pub fn flush(&mut self) {
        self.device.flush();
    }

    /// Returns a completed read, if there is one. It never blocks, and finding none takes no system call.
    pub fn poll(&mut self) -> Option<Landed> {
        self.next_landed(|device| device.poll())
    }

    /// Flushes, then blocks until a read completes. Returns `None` if none is in flight.
    pub fn wait(&mut self) -> Option<Landed> {
        self.device.flush();
        self.next_landed(|device| device.wait())
    }

    /// The current [`FileStamp`] of each window's file, or `None` where the system does not provide one.
    pub fn stamps(&self) -> impl Iterator<Item = Option<FileStamp>> {
        self.sources.iter().map(Source::stamp)
    }

    /// How many times [`check_unchanged`](Self::check_unchanged) has found that a file changed.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Checks whether the files that hold the `len` bytes at `offset` have changed. Returns the current
    /// [generation](Self::generation), or `None` if a write to one of them may be in progress. Call it
    /// after a read of those bytes has completed.
    ///
    /// Two reads of the range returned the same bytes if the generation before the first was submitted
    /// equals the one that this returns after the second.
    pub fn check_unchanged(&mut self, offset: u64, len: u64) -> Option<u64> {
        let [first, last] = [offset, offset.saturating_add(len.saturating_sub(1))]
            .map(|offset| self.windows.locate(offset).window);
        let mut is_known = true;
        for window in first..=last {
            match self.detectors[window].observe(SystemTime::now(), self.sources[window].stamp()) {
                Change::None => {}
                Change::Finished => self.generation += 1,
                Change::Unknown => is_known = false,
            }
        }
        is_known.then_some(self.generation)
    }

    /// How many reads have been submitted and not yet handed back.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// How many reads may be in flight at once.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The length of the window in bytes.
    pub fn window_len(&self) -> u64 {
        self.windows.len()
    }

    /// The total bytes read for completed reads, including alignment padding.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// How many reads completed later than [`Options::simulate`] called for, because the real storage
    /// was slower. If many did, timings reflect the real storage and not the simulated one.
    pub fn late_reads(&self) -> u64 {
        self.device.late_reads()
    }

    /// The back end in use, which is never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether all reads bypass the page cache.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// The maximum bytes of page cache that reads occupy at any moment, which a memory budget must
    /// allow for. It is zero when the system confirms that reads are direct.
    pub fn page_cache_bytes(&self) -> usize {
        self.page_cache_bytes
    }

    /// The slower read methods that were chosen at opening because a faster one was unavailable. The
    /// list never changes, so the caller can report it once.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    fn check(&self, read: &Read) -> Result<(), Refusal> {
        let needed = self.slot_bytes_at(read.offset, read.len);
        if read.offset.saturating_add(read.len as u64) > self.window_len() {
            Err(Refusal::OutsideWindow)
        } else if read.slot.capacity() < needed {
            Err(Refusal::SlotTooSmall { needed })
        } else if self.in_flight == self.depth {
            Err(Refusal::QueueFull)
        } else {
            Ok(())
        }
    }

    fn queue(&mut self, transfer: Transfer) {
        if self.started == self.depth {
            return self.waiting.push_back(transfer);
        }
        self.device.submit(transfer);
        self.started += 1;
    }

    /// Takes transfers from the device until one completes a read.
    fn next_landed(&mut self, take: fn(&mut dyn Device) -> Option<Transfer>) -> Option<Landed> {
        loop {
            let transfer = take(&mut *self.device)?;
            self.started -= 1;
            self.bytes_read += transfer.bytes_read();
            if let Some(next) = self.waiting.pop_front() {
                self.queue(next);
                self.device.flush();
            }
            if let Some(landed) = self.land(transfer) {
                self.in_flight -= 1;
                return Some(landed);
            }
        }
    }

    fn land(&mut self, transfer: Transfer) -> Option<Landed> {
        if !transfer.is_part {
            return Some(transfer.land());
        }
        let place = &mut self.gathers[transfer.id as usize];
        place.take_if(|gather| gather.finish_part(transfer.into_result())).map(Gather::land)
    }
}

impl fmt::Debug for Flash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flash")
            .field("backend", &self.backend)
            .field("direct", &self.direct)
            .field("in_flight", &self.in_flight)
            .finish_non_exhaustive()
    }
}
