//! An anonymous memory mapping on Unix, with each system's calls for huge pages, prefaulting and discarding.

#![expect(unsafe_code, reason = "discarding pages changes memory behind the compiler's back")]

use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
#[cfg(any(target_os = "linux", target_os = "android"))]
use rustix::mm::{Advice, madvise};

use super::HUGE_PAGE;

/// The system's page size in bytes: 4 KiB on most machines, 16 KiB on many phones.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Zeroed address space that costs no memory until it is touched, and then only small pages
/// unless huge ones are [advised](Self::advise_huge). Ranges are in bytes from its start.
pub(super) struct Mapping {
    map: MmapRaw,
    /// Bytes skipped so that a mapping with room for a huge page starts at the boundary of one.
    padding: usize,
}

impl Mapping {
    pub fn new(len: usize) -> io::Result<Self> {
        let align = if len < HUGE_PAGE { page_size() } else { HUGE_PAGE };
        let padded = len.checked_add(align - page_size()).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapRaw::from(MmapOptions::new().len(padded).no_reserve_swap().map_anon()?);
        let padding = map.as_ptr().addr().wrapping_neg() % align;
        let mapping = Self { map, padding };
        mapping.forbid_huge();
        Ok(mapping)
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.padding + offset)
    }

    /// Does nothing: on Unix the whole mapping is usable without being committed.
    pub fn commit(&self, _range: Range<usize>) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
impl Mapping {
    /// Allows or forbids huge pages in `range`. Allowing may fail harmlessly, but forbidding must take
    /// effect. If it fails because the process may not split its mappings any further, huge pages are
    /// forbidden in this whole mapping, which needs no split.
    pub fn advise_huge(&self, range: Range<usize>, huge: bool) {
        let advice = if huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        if !self.hint(advice, range) && !huge {
            self.forbid_huge();
        }
    }

    fn forbid_huge(&self) {
        // A kernel that refuses this has no huge pages to forbid.
        // SAFETY: The range is the whole mapping, and this advice changes no byte.
        _ = unsafe {
            madvise(self.map.as_mut_ptr().cast(), self.map.len(), Advice::LinuxNoHugepage)
        };
    }

    /// Faults `range` in with one call, if the kernel is new enough.
    pub fn populate(&self, range: Range<usize>) {
        self.hint(Advice::LinuxPopulateWrite, range);
    }

    /// Returns the pages of `range` to the system.
    ///
    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // A huge page that is partly unmapped stays allocated until memory runs short. `MADV_COLD` on a
        // part of it makes the kernel split it now.
        for edge in [range.start, range.end - page_size()] {
            self.hint(Advice::LinuxCold, edge..edge + page_size());
        }
        // SAFETY: The caller vouches that nobody sees these pages turn to zeros.
        _ = unsafe { madvise(self.at(range.start).cast(), range.len(), Advice::LinuxDontNeed) };
    }

    /// Gives advice that changes no byte, and says whether it was taken.
    fn hint(&self, advice: Advice, range: Range<usize>) -> bool {
        // SAFETY: It is only given advice about huge, cold or populated pages, which changes how
        // memory is backed and never what it holds.
        unsafe { madvise(self.at(range.start).cast(), range.len(), advice) }.is_ok()
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
impl Mapping {
    pub fn advise_huge(&self, _range: Range<usize>, _huge: bool) {}

    fn forbid_huge(&self) {}

    pub fn populate(&self, _range: Range<usize>) {}

    /// Returns the pages of `range` to the system.
    ///
    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub unsafe fn discard(&self, range: Range<usize>) {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

        // `MADV_DONTNEED` is only a hint here, so fresh pages are mapped over the old ones.
        let (start, access) = (self.at(range.start).cast(), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: The caller vouches that the range is ours and unused.
        _ = unsafe { mmap_anonymous(start, range.len(), access, flags) };
    }
}
