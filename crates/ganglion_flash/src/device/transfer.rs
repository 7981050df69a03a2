//! One read in progress, and the rules for going on with it.
//!
//! A transfer covers the aligned blocks around the wanted bytes, one piece at a time. A device
//! only asks for the next piece and reports what came of it, so long reads, short reads,
//! interruptions and the end of the file mean the same on all of them.

use std::io::{self, ErrorKind};
use std::ops::Range;

use crate::memory::Buffer;
use crate::{ALIGN, Landed};

/// How many tries in a row may bring nothing before the read fails, rather than hangs.
pub(super) const MAX_RETRIES: u32 = 1000;

pub(crate) struct Transfer {
    id: u64,
    /// For a device that wraps another to know the transfer by, since ids need not differ.
    pub ticket: u64,
    buffer: Buffer,
    /// The aligned offset in the file of the buffer's first byte.
    base: u64,
    /// The part of the buffer that the caller asked for.
    wanted: Range<usize>,
    /// How much of the buffer has been read.
    filled: usize,
    bytes_read: u64,
    retries: u32,
    error: Option<io::Error>,
}

impl Transfer {
    /// A transfer of `len` bytes at `offset` in the file, whose aligned blocks fit in `buffer`.
    pub fn new(id: u64, offset: u64, len: usize, buffer: Buffer) -> Self {
        let lead = (offset % ALIGN as u64) as usize;
        let (base, wanted) = (offset - lead as u64, lead..lead + len);
        Self {
            id,
            ticket: 0,
            buffer,
            base,
            wanted,
            filled: 0,
            bytes_read: 0,
            retries: 0,
            error: None,
        }
    }

    /// The offset in the file and the memory for the next piece, of `max_len` bytes at most.
    pub fn next_piece(&mut self, max_len: usize) -> (u64, &mut [u8]) {
        let end = self.wanted.end.next_multiple_of(ALIGN).min(self.filled + max_len);
        (self.position(), &mut self.buffer.as_mut_slice()[self.filled..end])
    }

    /// The offset in the file of the next piece.
    pub fn position(&self) -> u64 {
        self.base + self.filled as u64
    }

    /// The size of the aligned blocks around the wanted bytes.
    pub fn padded_len(&self) -> u64 {
        self.wanted.end.next_multiple_of(ALIGN) as u64
    }

    /// Takes in what came of reading the piece.
    pub fn advance(&mut self, outcome: io::Result<usize>, direct: bool) {
        match outcome {
            Ok(count) => self.fill(count, direct),
            Err(error) if is_transient(&error) && self.retries < MAX_RETRIES => self.retries += 1,
            Err(error) => self.fail(error),
        }
    }

    pub fn fail(&mut self, error: io::Error) {
        self.error = Some(error);
    }

    pub fn is_finished(&self) -> bool {
        self.error.is_some() || self.filled >= self.wanted.end
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    pub fn land(self) -> Landed {
        let (bytes, result) = match self.error {
            None => (self.wanted, Ok(())),
            Some(error) => (0..0, Err(error)),
        };
        Landed { id: self.id, slot: self.buffer.into_slot(bytes), result }
    }

    fn fill(&mut self, count: usize, direct: bool) {
        self.bytes_read += count as u64;
        self.retries = 0;
        if self.filled + count >= self.wanted.end {
            self.filled += count;
            return;
        }
        // A direct read can go on only from the start of a block.
        let kept = if direct { count - count % ALIGN } else { count };
        self.filled += kept;
        if kept == 0 {
            let end = self.base + self.wanted.end as u64;
            let message = format!("the file is truncated: it ends before byte {end}");
            self.fail(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
    }
}

/// Whether the same call may well succeed if it is made again.
pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
}

#[cfg(test)]
impl Transfer {
    pub fn example(id: u64, offset: u64, len: usize) -> Self {
        let slot = crate::Arena::new(1 << 20).unwrap().slot(1 << 16).unwrap();
        Self::new(id, offset, len, slot.into_buffer().unwrap())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transfer(offset: u64, len: usize) -> Transfer {
        Transfer::example(0, offset, len)
    }

    fn piece(transfer: &mut Transfer) -> (u64, usize) {
        let (offset, memory) = transfer.next_piece(1 << 20);
        (offset, memory.len())
    }

    #[test]
    fn a_short_direct_read_goes_on_from_the_last_whole_block() {
        let mut transfer = transfer(4100, 10_000);
        assert_eq!(piece(&mut transfer), (4096, 12_288));
        transfer.advance(Ok(5000), true);
        assert_eq!(piece(&mut transfer), (8192, 8192));
        transfer.advance(Ok(5908), true);
        assert!(transfer.is_finished());
        assert_eq!(transfer.bytes_read(), 10_908);
        assert_eq!(transfer.land().slot.bytes().len(), 10_000);
    }

    #[test]
    fn a_short_buffered_read_goes_on_from_the_next_byte() {
        let mut transfer = transfer(0, 4096);
        transfer.advance(Ok(1), false);
        assert!(!transfer.is_finished());
        assert_eq!(piece(&mut transfer), (1, 4095));
    }

    #[test]
    fn interruptions_are_retried() {
        let mut transfer = transfer(0, 4096);
        for kind in [ErrorKind::Interrupted, ErrorKind::WouldBlock] {
            transfer.advance(Err(kind.into()), true);
            assert!(!transfer.is_finished());
        }
        transfer.advance(Ok(4096), true);
        assert!(transfer.land().result.is_ok());
    }

    #[test]
    fn a_device_that_is_never_ready_fails_the_read() {
        let mut transfer = transfer(0, 4096);
        for _ in 0..=MAX_RETRIES {
            transfer.advance(Err(ErrorKind::WouldBlock.into()), true);
        }
        assert_eq!(transfer.land().result.unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    #[test]
    fn an_error_halfway_leaves_the_slot_empty() {
        let mut transfer = transfer(0, 8192);
        transfer.advance(Ok(4096), true);
        transfer.advance(Err(io::Error::other("unplugged")), true);
        let landed = transfer.land();
        assert_eq!(landed.result.unwrap_err().to_string(), "unplugged");
        assert!(landed.slot.bytes().is_empty());
    }
}
