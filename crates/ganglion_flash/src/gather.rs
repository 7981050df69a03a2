//! Reads of several ranges into one slot. Each range is a transfer of its own, so they overlap.

use std::{io, ops::Range};

use crate::{ALIGN, Landed, memory::Buffer};

/// One of the ranges of a [`Flash::gather`](crate::Flash::gather).
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Where the bytes start, counted from the start of the window. They lie in one file.
    pub offset: u64,
    /// How many bytes are wanted.
    pub len: usize,
    /// Where its first block goes in the slot: a multiple of [`ALIGN`]. The bytes start a
    /// [lead](crate::Flash::lead) after that.
    pub at: usize,
}

impl Part {
    /// What it takes of the slot, whatever its lead.
    pub fn room(&self) -> Range<usize> {
        self.at..self.at + (self.len + ALIGN).next_multiple_of(ALIGN)
    }
}

/// A read whose parts have yet to land.
pub(crate) struct Gather {
    pub id: u64,
    /// What the parts have left of the slot.
    pub rest: Buffer,
    pub parts_left: usize,
    /// The first failure, if any part has failed.
    pub result: io::Result<()>,
}

impl Gather {
    /// Takes in what came of a part, and says whether it was the last.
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
