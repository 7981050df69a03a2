//! A buffer with one owner and any number of readers.
//!
//! A slot and its leases share one reference count. The slot is written only while that count is
//! one, and its pages are released only when it reaches zero.

#![expect(unsafe_code, reason = "slots are views of a raw mapping")]

use std::ops::{Deref, DerefMut, Range};
use std::{fmt, slice};

use super::arena::Claim;
use super::sync::Arc;

/// A page-aligned buffer in an [`Arena`](super::Arena), for a [`Flash`](crate::Flash) to fill.
///
/// Its memory returns to the system as soon as it and all its leases are dropped.
pub struct Slot {
    view: Lease,
}

impl Slot {
    pub(super) fn new(claim: Claim) -> Self {
        Self { view: Lease { claim: Arc::new(claim), filled: 0..0 } }
    }

    /// The size of the buffer in bytes, which is what it costs in memory.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.view.claim.len()
    }

    /// Exactly the bytes that the last read asked for. Empty if that read failed, or before the first read.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.view
    }

    /// Shares [`bytes`](Self::bytes) without borrowing the slot, and without allocating.
    #[inline]
    pub fn lease(&self) -> Lease {
        self.view.clone()
    }

    /// Whether a lease exists, in which case the slot cannot be read into.
    #[inline]
    pub fn is_leased(&self) -> bool {
        Arc::strong_count(&self.view.claim) > 1
    }

    /// Converts the slot into a writable buffer that starts with its [`bytes`](Self::bytes). Returns
    /// the slot as the error if it is leased.
    pub fn into_memory(self) -> Result<Buffer, Self> {
        let filled = self.view.filled.clone();
        let mut buffer = self.into_buffer()?;
        if filled.start > 0 {
            buffer.copy_within(filled, 0);
        }
        Ok(buffer)
    }

    /// Returns all of the slot's memory for writing. The first `len` bytes become its [`bytes`](Self::bytes).
    ///
    /// # Panics
    ///
    /// If the slot is leased, or its capacity is less than `len`.
    pub fn rewrite(&mut self, len: usize) -> &mut [u8] {
        let claim = Arc::get_mut(&mut self.view.claim).expect("a leased slot is never written");
        assert!(len <= claim.len());
        self.view.filled = 0..len;
        // SAFETY: The claim keeps the range mapped. No lease exists, and none can be made while the
        // slot is borrowed.
        unsafe { slice::from_raw_parts_mut(claim.as_ptr(), claim.len()) }
    }

    /// Takes the slot for writing, unless it is leased.
    pub(crate) fn into_buffer(mut self) -> Result<Buffer, Self> {
        // Unlike `Arc::strong_count`, `get_mut` orders the last lease's reads before our writes.
        match Arc::get_mut(&mut self.view.claim) {
            Some(claim) => Ok(Buffer { range: 0..claim.len(), claim: self.view.claim }),
            None => Err(self),
        }
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot")
            .field("capacity", &self.capacity())
            .field("filled", &self.view.filled)
            .field("is_leased", &self.is_leased())
            .finish()
    }
}

/// A shared view of a [`Slot`]'s bytes, which neither change nor go away while it exists.
#[derive(Clone)]
pub struct Lease {
    claim: Arc<Claim>,
    /// Always inside the claim.
    filled: Range<usize>,
}

impl Deref for Lease {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: The claim keeps the range mapped, and `filled` is inside it. Only a `Buffer`
        // writes to it, and none can exist while this handle does.
        unsafe {
            slice::from_raw_parts(self.claim.as_ptr().add(self.filled.start), self.filled.len())
        }
    }
}

impl AsRef<[u8]> for Lease {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Exclusive, writable access to all or part of a slot's memory.
pub struct Buffer {
    claim: Arc<Claim>,
    /// Inside the claim, and disjoint from every other buffer's range.
    range: Range<usize>,
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: The claim keeps the range mapped, and no other handle to it exists or can be made.
        unsafe {
            slice::from_raw_parts(self.claim.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: The claim keeps the range mapped, and `&mut self` is the only way to reach it.
        unsafe {
            slice::from_raw_parts_mut(self.claim.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Buffer {
    /// Returns `part` as its own buffer, and keeps only what follows it. `part` is relative to the
    /// slot's start.
    pub(crate) fn split_off(&mut self, part: Range<usize>) -> Self {
        assert!(
            self.range.start <= part.start && part.start <= part.end && part.end <= self.range.end
        );
        self.range.start = part.end;
        Self { claim: Arc::clone(&self.claim), range: part }
    }

    /// Ends the writing, and makes `filled` the slot's bytes. Any parts must have been dropped.
    pub(crate) fn into_slot(mut self, filled: Range<usize>) -> Slot {
        assert!(
            Arc::get_mut(&mut self.claim).is_some(),
            "a part of the slot is still being written"
        );
        assert!(filled.start <= filled.end && filled.end <= self.claim.len());
        Slot { view: Lease { claim: self.claim, filled } }
    }
}
