//! Reads of several ranges into one slot. Each range is a separate transfer, so they run concurrently.

use std::{io, ops::Range};

use crate::{ALIGN, Landed, memory::Buffer};

/// One of the ranges of a [`Flash::gather`](crate::Flash::gather).
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Where the bytes start, counted from the start of the window. The range must lie within one file.
    pub offset: u64,
    /// How many bytes are wanted.
    pub len: usize,
    /// Where the part's first aligned block goes in the slot: a multiple of [`ALIGN`]. The wanted bytes
    /// start [`Flash::lead`](crate::Flash::lead) bytes after that.
    pub at: usize,
}

impl Part {
    /// The range of the slot that this part reserves, which is large enough for any alignment padding.
    pub fn room(&self) -> Range<usize> {
        self.at..self.at + (self.len + ALIGN).next_multiple_of(ALIGN)
    }
}

/// A gather with parts still in flight.
pub(crate) struct Gather {
    pub id: u64,
    /// The remainder of the slot, after each part's buffer was split off.
    pub rest: Buffer,
    pub parts_left: usize,
    /// The first failure, if any part has failed.
    pub result: io::Result<()>,
}

impl Gather {
    /// Records the result of one part, and returns whether it was the last.
    pub fn finish_part(&mut self, result: io::Result<()>) -> bool {
        if self.result.is_ok() {
            self.result = result;
        }
        self.parts_left -= 1;
        self.parts_left == 0
    }

    pub fn land(self) -> Landed {
        Landed { id: self.id, slot: self.rest.into_slot(0..0), result: self.result }
    }
}
