//! A buffer with a mapping to itself, so that dropping it is the same as giving it back.

#![expect(unsafe_code, reason = "the buffer is a view of a raw mapping")]

use std::ops::{Deref, DerefMut};
use std::{fmt, io, slice};

use super::HUGE_PAGE;
use super::mapping::{Mapping, page_size};

/// Zeroed, page-aligned bytes for KV pages and scratch.
///
/// They cost memory once they are touched, never more than their length rounded up to whole pages,
/// and it returns to the system when they are dropped.
pub struct Pages {
    mapping: Mapping,
    len: usize,
}

impl Pages {
    /// Maps `bytes` zeros, which may be none.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let mapping = Mapping::new(bytes)?;
        mapping.commit(0..bytes)?;
        if bytes >= HUGE_PAGE {
            mapping.advise_huge(0..bytes - bytes % HUGE_PAGE, true);
        }
        Ok(Self { mapping, len: bytes })
    }

    /// Makes every page resident now, rather than one fault at a time later. The bytes keep their
    /// values.
    pub fn populate(&mut self) {
        if self.mapping.populate(0..self.len) {
            return;
        }
        for byte in self.iter_mut().step_by(page_size()) {
            let value = *byte;
            // SAFETY: The pointer comes from a unique reference.
            unsafe { std::ptr::write_volatile(byte, value) };
        }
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
