//! Positional reads and writes that leave nothing in the page cache.
//!
//! A memory limit counts the pages that a process has read or dirtied, so a pass over a large file prefetches
//! a little and drops the pages behind it. `ganglion_flash::Uncached` does the same for files that are read
//! or written sequentially.

use std::{
    borrow::Borrow,
    fs::File,
    io::{self, Read},
    ops::Range,
    thread,
    time::Duration,
};

use ganglion_flash::{CACHE_SERIALIZES_DIRECT_READS, DirectReader};

/// How far a [`RangeReader`] has the system read ahead.
const READ_AHEAD: u64 = 1 << 20;

/// The largest unit in which a system caches a file. It is only dropped whole.
const LARGEST_FOLIO: u64 = 2 << 20;

/// The unit in which a system caches a small read, at its largest.
const LARGEST_PAGE: u64 = 16 << 10;

/// How often a call that is interrupted, or finds its storage busy, is tried again, and how soon.
const RETRIES: (usize, Duration) = (1000, Duration::from_micros(200));

/// Reads a range of a file from start to end. A file that ends early is an error.
pub(crate) struct RangeReader<F: Borrow<File>> {
    file: F,
    left: Range<u64>,
    /// The part that may be in the page cache on our account.
    cached: Range<u64>,
    /// Does the reading on a system where one cached read of a pack would slow the engine's own.
    direct: Option<DirectReader>,
}

impl<F: Borrow<File>> RangeReader<F> {
    pub fn new(file: F, range: Range<u64>) -> Self {
        cache::take_over(file.borrow());
        let direct =
            CACHE_SERIALIZES_DIRECT_READS.then(|| DirectReader::new(file.borrow(), range.clone()));
        let direct = direct.and_then(Result::ok);
        Self { file, cached: range.start..range.start, left: range, direct }
    }

    fn release_up_to(&mut self, end: u64) {
        let start = self.cached.start - self.cached.start % LARGEST_FOLIO;
        cache::release(self.file.borrow(), start..end);
        self.cached.start = end;
    }
}

impl<F: Borrow<File>> Read for RangeReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.left.end - self.left.start).min(buffer.len() as u64);
        if len == 0 {
            return Ok(0);
        }
        if self.left.start + len + READ_AHEAD / 2 > self.cached.end {
            let end = self.left.end.min(self.left.start + len + READ_AHEAD);
            self.release_up_to(self.left.start);
            cache::prefetch(self.file.borrow(), self.cached.end..end);
            self.cached.end = self.cached.end.max(end);
        }
        let read = match &mut self.direct {
            Some(direct) => direct.read(buffer)?,
            None => read_at(self.file.borrow(), &mut buffer[..len as usize], self.left.start)?,
        };
        if read == 0 {
            return Err(shrunk());
        }
        self.left.start += read as u64;
        Ok(read)
    }
}

impl<F: Borrow<File>> Drop for RangeReader<F> {
    fn drop(&mut self) {
        self.release_up_to(self.cached.end.next_multiple_of(LARGEST_FOLIO));
    }
}

/// Reads `ranges` into `out`, concatenated. All reads are requested first, to keep the disk's queue full.
pub(crate) fn gather<'a>(
    ranges: impl Iterator<Item = (&'a File, Range<u64>)> + Clone,
    mut out: &mut [u8],
) -> io::Result<()> {
    ranges.clone().for_each(|(file, range)| cache::prefetch(file, range));
    for (file, range) in ranges.clone() {
        let part;
        (part, out) = out.split_at_mut((range.end - range.start) as usize);
        read_exact_at(file, part, range.start)?;
    }
    for (file, Range { start, end }) in ranges {
        cache::release(file, start - start % LARGEST_PAGE..end.next_multiple_of(LARGEST_PAGE));
    }
    Ok(())
}

/// Fills `buffer` from `offset`. What it reads stays in the page cache.
pub(crate) fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        match read_at(file, buffer, offset)? {
            0 => return Err(shrunk()),
            read => (buffer, offset) = (&mut buffer[read..], offset + read as u64),
        }
    }
    Ok(())
}

fn shrunk() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the file has shrunk since it was opened")
}

/// Writes all of `bytes` at `offset`. Threads may share the file.
pub(crate) fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        #[cfg(unix)]
        let write = || std::os::unix::fs::FileExt::write_at(file, bytes, offset);
        #[cfg(windows)]
        let write = || std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
        match patiently(write)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => (bytes, offset) = (&bytes[written..], offset + written as u64),
        }
    }
    Ok(())
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return patiently(|| std::os::unix::fs::FileExt::read_at(file, buffer, offset));
    #[cfg(windows)]
    return patiently(|| std::os::windows::fs::FileExt::seek_read(file, buffer, offset));
}

fn patiently(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    let (mut left, pause) = RETRIES;
    loop {
        let outcome = call();
        let kind = outcome.as_ref().err().map(io::Error::kind);
        if left == 0
            || !matches!(kind, Some(io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock))
        {
            return outcome;
        }
        left -= 1;
        thread::sleep(pause);
    }
}

/// Waits for what was written to reach the disk, and drops it from the page cache.
pub(crate) fn flush(file: &File) -> io::Result<()> {
    // There the cache is bypassed, and a sync would empty the drive's own.
    if !cfg!(target_vendor = "apple") {
        file.sync_data()?;
        cache::release(file, 0..i64::MAX as u64);
    }
    Ok(())
}

/// Makes `file` sparse or ends that, on a system where scattered writes need it. Says whether it did.
///
/// Before it writes to any other file, NTFS writes zeros over all that is unwritten before that place.
/// A pack's text files come first and lie at its end, so the whole pack would be written twice.
pub(crate) fn skip_zero_fill(_file: &File, _is_on: bool) -> bool {
    cfg_select! {
        windows => ganglion_flash::windows::set_sparse(_file, _is_on).is_ok(),
        _ => false,
    }
}

/// Advice to the page cache. A system may ignore it, so its failures are ignored too.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) mod cache {
    use std::{fs::File, num::NonZeroU64, ops::Range};

    use rustix::fs::{Advice, fadvise};

    /// Turns off the system's own read-ahead, which can be many megabytes.
    pub fn take_over(file: &File) {
        _ = fadvise(file, 0, None, Advice::Random);
    }

    pub fn prefetch(file: &File, range: Range<u64>) {
        advise(file, range, Advice::WillNeed);
    }

    pub fn release(file: &File, range: Range<u64>) {
        advise(file, range, Advice::DontNeed);
    }

    fn advise(file: &File, range: Range<u64>, advice: Advice) {
        if let Some(len) = NonZeroU64::new(range.end.saturating_sub(range.start)) {
            _ = fadvise(file, range.start, Some(len), advice);
        }
    }
}

/// Apple's systems can bypass the page cache, and Windows does not charge it to the process.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) mod cache {
    use std::{fs::File, ops::Range};

    pub fn take_over(_file: &File) {
        #[cfg(target_vendor = "apple")]
        let _ = rustix::fs::fcntl_nocache(_file, true);
    }

    pub fn prefetch(_: &File, _: Range<u64>) {}

    pub fn release(_: &File, _: Range<u64>) {}
}
