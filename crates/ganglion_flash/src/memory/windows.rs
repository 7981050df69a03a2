//! A mapping on Windows, which charges memory when it is committed and not when it is touched. A
//! region may be mostly free, so it is only reserved, and committed slot by slot.

#![expect(unsafe_code, reason = "the standard library cannot reserve address space")]

use std::ops::Range;
use std::{io, ptr};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
    VirtualAlloc, VirtualFree,
};

/// The system's page size in bytes, which on Windows is 4 KiB for every kind of CPU.
pub fn page_size() -> usize {
    4096
}

/// Address space that costs nothing until it is committed. Ranges are in bytes from its start.
pub(super) struct Mapping {
    start: *mut u8,
}

// SAFETY: It is only an address, and any thread may make the calls below.
unsafe impl Send for Mapping {}
// SAFETY: The address never changes, and the system serialises the calls that are made with it.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> io::Result<Self> {
        // SAFETY: The system picks a range that is not in use.
        let start = unsafe { VirtualAlloc(ptr::null(), len.max(1), MEM_RESERVE, PAGE_NOACCESS) };
        if start.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast() })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    /// Makes `range` usable, as zeros.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let (start, len) = (self.at(range.start).cast(), range.len());
        // SAFETY: Committing changes no byte of a page that is committed already, and fails outside
        // a reservation.
        if len > 0 && unsafe { VirtualAlloc(start, len, MEM_COMMIT, PAGE_READWRITE) }.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }

    /// Does nothing: large pages need a privilege on Windows, and cannot be partly released.
    pub fn advise_huge(&self, _range: Range<usize>, _huge: bool) {}

    pub fn populate(&self, _range: Range<usize>) {}

    /// Returns the pages of `range` to the system, until they are committed again.
    ///
    /// # Safety
    ///
    /// `range` is one or more whole pages of this mapping, and nothing refers to them.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: The caller vouches that the range is ours and unused.
        unsafe { VirtualFree(self.at(range.start).cast(), range.len(), MEM_DECOMMIT) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: This is where the reservation starts, and whatever refers to it borrows from this.
        unsafe { VirtualFree(self.start.cast(), 0, MEM_RELEASE) };
    }
}
