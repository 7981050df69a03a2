//! Which ranges of address space are free: a best-fit allocator that coalesces its neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Disjoint ranges, of which no two touch.
#[derive(Default)]
pub(super) struct FreeList {
    /// Each range's start and end.
    by_start: BTreeMap<usize, usize>,
    /// Each range's length and start.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// The maximum heap overhead of one range. It is in both trees, whose nodes are more than a third
    /// full even when their links are counted.
    pub const RANGE_BYTES: usize = 2 * 3 * size_of::<(usize, usize)>();

    /// Takes `len` bytes from the start of the shortest range that is long enough. Ties go to the
    /// lowest address, so that the highest ranges are left to coalesce.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let &(available, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start..start + available);
        if len < available {
            self.insert(start + len..start + available);
        }
        Some(start..start + len)
    }

    /// Adds `range`, joined with any that it touches, and returns the result.
    pub fn release(&mut self, range: Range<usize>) -> Range<usize> {
        let before = self.last_before(range.start).filter(|before| before.end == range.start);
        let after = self.by_start.get(&range.end).map(|&end| range.end..end);
        let mut joined = range;
        for neighbour in before.into_iter().chain(after) {
            joined = joined.start.min(neighbour.start)..joined.end.max(neighbour.end);
            self.remove(neighbour);
        }
        self.insert(joined.clone());
        joined
    }

    /// Removes a range that is in the list.
    pub fn remove(&mut self, range: Range<usize>) {
        self.by_start.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
    }

    /// Whether any part of `range` is free.
    pub fn overlaps(&self, range: Range<usize>) -> bool {
        self.last_before(range.end).is_some_and(|free| free.end > range.start)
    }

    /// Whether all of `range` is free.
    pub fn contains(&self, range: Range<usize>) -> bool {
        self.last_before(range.start + 1).is_some_and(|free| free.end >= range.end)
    }

    fn insert(&mut self, range: Range<usize>) {
        self.by_start.insert(range.start, range.end);
        self.by_len.insert((range.len(), range.start));
    }

    /// The last range that starts before `offset`.
    fn last_before(&self, offset: usize) -> Option<Range<usize>> {
        self.by_start.range(..offset).next_back().map(|(&start, &end)| start..end)
    }
}
