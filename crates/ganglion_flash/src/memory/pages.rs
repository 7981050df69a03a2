//! A buffer with its own mapping, so that dropping it returns the memory to the system.

#![expect(unsafe_code, reason = "the buffer is a view of a raw mapping")]

use std::ops::{Deref, DerefMut, Range};
use std::{fmt, io, slice};

use super::HUGE_PAGE;
use super::mapping::Mapping;

/// Zeroed, page-aligned bytes for KV pages and scratch.
///
/// Pages become resident when they are touched, and return to the system when the buffer is dropped.
/// The buffer never costs more than its length rounded up to whole pages.
pub struct Pages {
    mapping: Mapping,
    len: usize,
}

impl Pages {
    /// Maps a zeroed buffer of `bytes`, which may be 0.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let mapping = Mapping::new(bytes)?;
        mapping.commit(0..bytes)?;
        if bytes >= HUGE_PAGE {
            mapping.advise_huge(0..bytes - bytes % HUGE_PAGE, true);
        }
        Ok(Self { mapping, len: bytes })
    }

    /// Splits the buffer into ranges that threads can [populate](Self::populate) in parallel.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (len, step) = (self.len, if self.len < HUGE_PAGE { HUGE_PAGE / 8 } else { HUGE_PAGE });
        (0..len).step_by(step).map(move |start| start..len.min(start + step))
    }

    /// Makes one of its [pieces](Self::pieces) resident now, rather than one fault at a time later,
    /// where the system has a call for that. The bytes keep their values.
    pub fn populate(&self, piece: Range<usize>) {
        self.mapping.populate(piece);
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `new` has committed this many bytes, as zeros. Writing them takes `&mut self`.
        unsafe { slice::from_raw_parts(self.mapping.at(0), self.len) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `new` has committed this many bytes, and `&mut self` is the only way to them.
        unsafe { slice::from_raw_parts_mut(self.mapping.at(0), self.len) }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("len", &self.len).finish_non_exhaustive()
    }
}
