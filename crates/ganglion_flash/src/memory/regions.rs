//! Regions: the large mappings that slots are allocated from. A region is unmapped when its last slot
//! is freed.
//!
//! Huge pages make reads cheaper to submit and weights faster to scan, but they can waste memory: the
//! kernel rounds any touched page up to a huge page, and `khugepaged` fills a hole back in to make one.
//! So a region is treated as blocks of 2 MiB, and a block may be huge only while none of it is free.
//! The exception is the one block that is being filled from its start: it must be huge before its first
//! touch, or it would get small pages. Advice is given for whole blocks, so the kernel keeps one memory
//! area per block at worst.

#![expect(unsafe_code, reason = "the free list knows when a range's pages can be discarded")]

use std::ops::Range;

use super::free_list::FreeList;
use super::mapping::Mapping;
use super::{HUGE_PAGE, REGION};

/// Ranges are in one space of offsets, in which region `n` starts at `n * STRIDE`. The gap keeps
/// the free ranges of two regions from joining.
const STRIDE: usize = LARGEST_REGION + HUGE_PAGE;
/// iOS refuses a mapping of several gibibytes.
const LARGEST_REGION: usize = 16 * REGION;

#[derive(Default)]
pub(super) struct Regions {
    /// Each with its length. `None` where a region has been unmapped.
    mappings: Vec<Option<(Mapping, usize)>>,
    /// Until this much is mapped, regions are as large as they can be.
    pub expected_bytes: usize,
    /// Whether to skip discarding a released slot's pages, because its region is about to be unmapped.
    pub is_closing: bool,
    free: FreeList,
    /// The free end of the block that is being filled. Nothing else that is free may be resident.
    slack: Option<Range<usize>>,
}

impl Regions {
    /// Takes `len` bytes, which are whole pages and at most a region. They are not yet committed.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let range = self.free.take(len).or_else(|| {
            self.map_region()?;
            self.free.take(len)
        })?;
        if let Some(slack) = self.slack.take_if(|slack| slack.start == range.start) {
            self.slack = (range.end < slack.end).then_some(range.end..slack.end);
        }
        self.allow_huge_pages(&range);
        Some(range)
    }

    /// Returns the pages of `range` to the system, and its region too if that is now empty.
    ///
    /// # Safety
    ///
    /// `range` is from [`take`](Self::take), has not been released since, and nothing refers to it.
    pub unsafe fn release(&mut self, range: Range<usize>) {
        let blocks = blocks(&range);
        if self.slack.as_ref().is_some_and(|slack| blocks.contains(&slack.start)) {
            self.discard_slack();
        }
        if !self.is_closing {
            // SAFETY: The caller vouches that the range is taken and unused.
            unsafe { self.discard(range.clone()) };
        }
        let joined = self.free.release(range);
        let region = &mut self.mappings[joined.start / STRIDE];
        if region.take_if(|(_, len)| *len == joined.len()).is_some() {
            self.free.remove(joined);
        }
    }

    /// The mapping that a range of offsets lies in, and the range within that.
    pub fn locate(&self, range: Range<usize>) -> (&Mapping, Range<usize>) {
        let mapping = self.mappings[range.start / STRIDE].as_ref();
        let start = range.start % STRIDE;
        (
            &mapping.expect("a region stays mapped while it holds a slot").0,
            start..start + range.len(),
        )
    }

    /// Maps a new region at the lowest unused index, so that offsets grow no further than address space does.
    fn map_region(&mut self) -> Option<()> {
        let mapped: usize = self.mappings.iter().flatten().map(|&(_, len)| len).sum();
        let len = self.expected_bytes.saturating_sub(mapped).clamp(REGION, LARGEST_REGION);
        let len = len.next_multiple_of(HUGE_PAGE);
        let mapping = Mapping::new(len).ok()?;
        let index = self.mappings.iter().position(Option::is_none).unwrap_or_else(|| {
            self.mappings.push(None);
            self.mappings.len() - 1
        });
        self.mappings[index] = Some((mapping, len));
        self.free.release(index * STRIDE..index * STRIDE + len);
        Some(())
    }

    /// Allows huge pages in the blocks that `range`, which was just taken, has filled or begun to fill.
    fn allow_huge_pages(&mut self, range: &Range<usize>) {
        let mut huge = blocks(range);
        let (last_block, rest) = (huge.end - HUGE_PAGE, range.end..huge.end);
        if self.free.overlaps(huge.start..range.start) {
            huge.start += HUGE_PAGE;
        }
        if !rest.is_empty() && self.free.overlaps(rest.clone()) {
            if range.start <= last_block && self.free.contains(rest.clone()) {
                self.discard_slack();
                self.slack = Some(rest);
            } else {
                huge.end = last_block;
            }
        }
        if !huge.is_empty() {
            let (mapping, huge) = self.locate(huge);
            mapping.advise_huge(huge, true);
        }
    }

    fn discard_slack(&mut self) {
        if let Some(slack) = self.slack.take() {
            // SAFETY: The slack is whole pages that are free.
            unsafe { self.discard(slack) };
        }
    }

    /// Returns the pages of `range` to the system, and keeps it from filling them in again.
    ///
    /// # Safety
    ///
    /// `range` is whole pages of one region, and nothing refers to them.
    unsafe fn discard(&self, range: Range<usize>) {
        let (mapping, range) = self.locate(range);
        mapping.advise_huge(blocks(&range), false);
        // SAFETY: The caller vouches for the range.
        unsafe { mapping.discard(range) };
    }
}

/// `range`, widened to whole blocks.
fn blocks(range: &Range<usize>) -> Range<usize> {
    range.start / HUGE_PAGE * HUGE_PAGE..range.end.next_multiple_of(HUGE_PAGE)
}
