//! The state of one read in progress, shared by all back ends.
//!
//! A transfer reads the aligned blocks around the wanted bytes, one piece at a time. A device only asks
//! for the next piece and reports the result, so every back end handles long reads, short reads,
//! interruptions and the end of the file in the same way.
//!
//! A transfer that spans windows is split into *legs*, one per window. Where the windows' blocks do not
//! line up, a leg is read into the first free block of the buffer and then moved down to join the bytes
//! before it. A buffer with one spare block always has such a free block, so a leg that does not fit is
//! shortened, and another leg reads the rest.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use crate::memory::Buffer;
use crate::retry::{MAX_RETRIES, is_transient};
use crate::window::Windows;
use crate::{ALIGN, Landed};

pub(crate) struct Transfer {
    pub id: u64,
    /// A sequence number by which a wrapping device identifies the transfer, since ids need not be unique.
    pub ticket: u64,
    /// Whether this is one part of a [gather](crate::gather). If so, `id` is the gather's index.
    pub is_part: bool,
    buffer: Buffer,
    windows: Arc<Windows>,
    /// The part of the buffer that holds the wanted bytes of the finished legs.
    gathered: Range<usize>,
    leg: Leg,
    /// The wanted bytes that come after this leg, as offsets in the windows.
    rest: Range<u64>,
    bytes_read: u64,
    retries: u32,
    error: Option<io::Error>,
}

/// Blocks that are adjacent in one file.
#[derive(Default)]
struct Leg {
    window: usize,
    /// The offset in the file of the next piece, and its place in the buffer.
    position: u64,
    filled: usize,
    /// The part of the buffer that the wanted bytes are read into.
    wanted: Range<usize>,
}

impl Transfer {
    /// A transfer of `len` bytes at `offset` in `windows`. The buffer must have room for those bytes
    /// plus their [lead](Windows::lead), or plus a whole block if `lead` returns `None`.
    pub fn new(id: u64, windows: Arc<Windows>, offset: u64, len: usize, buffer: Buffer) -> Self {
        let lead = windows.lead(offset, len).unwrap_or(0);
        let mut transfer = Self {
            id,
            ticket: 0,
            is_part: false,
            buffer,
            windows,
            gathered: lead..lead,
            leg: Leg::default(),
            rest: offset..offset + len as u64,
            bytes_read: 0,
            retries: 0,
            error: None,
        };
        transfer.begin_leg(0);
        transfer
    }

    /// The offset in the file and the memory for the next piece, of `max_len` bytes at most.
    pub fn next_piece(&mut self, max_len: usize) -> (u64, &mut [u8]) {
        let Leg { position, filled, ref wanted, .. } = self.leg;
        let end = wanted.end.next_multiple_of(ALIGN).min(filled + max_len);
        (position, &mut self.buffer[filled..end])
    }

    /// Which window the next piece is in.
    pub fn window(&self) -> usize {
        self.leg.window
    }

    /// The offset in that window's file of the next piece.
    pub fn position(&self) -> u64 {
        self.leg.position
    }

    /// The size of the aligned blocks around the wanted bytes, before any has been read.
    pub fn padded_len(&self) -> u64 {
        (self.leg.wanted.end as u64 + self.rest.end - self.rest.start)
            .next_multiple_of(ALIGN as u64)
    }

    /// Records the result of reading the current piece.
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
        self.error.is_some() || self.leg.filled >= self.leg.wanted.end
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// Finishes one part of a gather, dropping its share of the slot's buffer.
    pub fn into_result(self) -> io::Result<()> {
        self.error.map_or(Ok(()), Err)
    }

    pub fn land(self) -> Landed {
        let (bytes, result) = match self.error {
            None => (self.gathered, Ok(())),
            Some(error) => (0..0, Err(error)),
        };
        Landed { id: self.id, slot: self.buffer.into_slot(bytes), result }
    }

    fn fill(&mut self, count: usize, direct: bool) {
        self.bytes_read += count as u64;
        self.retries = 0;
        let leg = &mut self.leg;
        let missing = leg.wanted.end - leg.filled;
        // A direct read can go on only from the start of a block.
        let kept = if direct && count < missing { count - count % ALIGN } else { count };
        leg.filled += kept;
        leg.position += kept as u64;
        if kept >= missing {
            self.end_leg();
        } else if kept == 0 {
            let end = leg.position + missing as u64;
            let file = self.windows.name(leg.window);
            let message = format!("{file} is truncated: it ends before byte {end}");
            self.fail(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
    }

    /// Starts the next leg: as many remaining bytes as fit in the buffer from `start`, which is aligned.
    fn begin_leg(&mut self, start: usize) {
        let place = self.windows.locate(self.rest.start);
        let first = start + place.lead();
        let room = self.buffer.len() - first;
        let len = (self.rest.end - self.rest.start).min(place.left).min(room as u64);
        self.rest.start += len;
        self.leg = Leg {
            window: place.window,
            position: place.file_offset - place.lead() as u64,
            filled: start,
            wanted: first..first + len as usize,
        };
    }

    fn end_leg(&mut self) {
        let wanted = self.leg.wanted.clone();
        if wanted.start != self.gathered.end {
            self.buffer.copy_within(wanted.clone(), self.gathered.end);
        }
        self.gathered.end += wanted.len();
        if !self.rest.is_empty() {
            self.begin_leg(self.gathered.end.next_multiple_of(ALIGN));
        }
    }
}

#[cfg(test)]
impl Transfer {
    pub fn example(id: u64, offset: u64, len: usize) -> Self {
        let slot = crate::Arena::default().slot(1 << 16).unwrap();
        Self::new(
            id,
            Arc::new(Windows::new([(0, 1 << 20)])),
            offset,
            len,
            slot.into_buffer().unwrap(),
        )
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
