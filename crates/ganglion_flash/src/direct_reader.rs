//! Blocking direct reads for a caller whose offsets and buffers have no alignment.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use crate::retry::retrying;
use crate::source::Source;
use crate::{ALIGN, Pages};

/// The maximum size of one read.
const BUFFER_BYTES: u64 = 1 << 20;

/// Reads a range of a file sequentially by direct I/O, through a buffer of at most 1 MiB. It stops
/// early if the file is shorter than the range.
pub struct DirectReader {
    source: Source,
    buffer: Pages,
    /// The part of `buffer` that has not been handed out.
    unread: Range<usize>,
    /// The part of the range that has not been read into `buffer` yet.
    left: Range<u64>,
}

impl DirectReader {
    /// Opens `range` of `file`, or fails if direct I/O is unavailable. The caller's handle keeps its flags.
    pub fn new(file: &File, range: Range<u64>) -> io::Result<Self> {
        let source = Source::buffered(file)?.to_direct(range.start)?;
        let buffer = Pages::new(blocks_around(&range).1)?;
        Ok(Self { source, buffer, unread: 0..0, left: range })
    }

    fn fill(&mut self) -> io::Result<()> {
        let (offset, len) = blocks_around(&self.left);
        let read = retrying(|| self.source.read_at(offset, &mut self.buffer[..len]))?;
        let end = (offset + read as u64).clamp(self.left.start, self.left.end);
        self.unread = (self.left.start - offset) as usize..(end - offset) as usize;
        self.left.start = end;
        Ok(())
    }
}

/// The offset and the length of the next read for `range`.
fn blocks_around(range: &Range<u64>) -> (u64, usize) {
    let offset = range.start - range.start % ALIGN as u64;
    let len = range.end.saturating_sub(offset).min(BUFFER_BYTES) as usize;
    (offset, len.next_multiple_of(ALIGN))
}

impl Read for DirectReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.left.is_empty() {
            self.fill()?;
        }
        let read = (&self.buffer[self.unread.clone()]).read(out)?;
        self.unread.start += read;
        Ok(read)
    }
}
