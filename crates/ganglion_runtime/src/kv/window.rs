//! The KV pages of a sequence's sliding-window layers.
//!
//! A sequence has the pages of its window, and those of the window at each of its snapshots. The
//! snapshot of its prompt may also reach further back, through *old pages*, for a later prompt that
//! diverges there. Every other page is freed before the next step.

use std::ops::Range;

use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{PageKind, StateShape};

use super::{Allocation, KvCache, SnapshotKind, pages::PageTable};

impl KvCache {
    /// The greatest length, up to `len`, for which it has the whole window.
    pub(super) fn window_reach(&self, mut len: usize) -> usize {
        let Some(window) = self.window else { return len };
        while let Some(missing) = window.needed(len).find(|&index| !self.window_table().has(index))
        {
            len = missing * PAGE_POSITIONS;
        }
        len
    }

    /// The indices of the window's pages that it has for a `len` within its reach.
    pub fn window_pages(&self, len: usize) -> Range<usize> {
        let kept = self.kept_pages(len);
        let missing = kept.clone().rfind(|&index| !self.window_table().has(index));
        missing.map_or(kept.start, |index| index + 1)..kept.end
    }

    /// The memory of those pages.
    pub fn window_memory(&self, len: usize) -> impl Iterator<Item = Allocation> + Clone {
        let bytes = self.window.map_or(0, |window| window.page);
        self.window_table().pages(self.kept_pages(len)).map(move |it| Allocation::of(it, bytes))
    }

    /// Frees the pages that neither its window nor a snapshot needs, except for the old pages that `keep`
    /// accepts. The latest page is tested first. Returns whether any page was released.
    pub fn trim_window(&mut self, mut keep: impl FnMut(Allocation) -> bool) -> bool {
        let Some(window) = self.window else { return false };
        let (mut held, mut any) = (self.held_pages(), false);
        // Those that were reserved for draft tokens are soon written again.
        held[0].end = (self.len + StateShape::LAG).div_ceil(PAGE_POSITIONS);
        let old = 0..held[1 + SnapshotKind::Prompt as usize].start;
        self.tables[PageKind::Window as usize].retain(|index, page| {
            let stays = held.iter().any(|pages| pages.contains(&index))
                || old.contains(&index) && keep(Allocation::of(page, window.page));
            any |= !stays;
            stays
        });
        any
    }

    /// The size of its window's pages and its snapshots', each divided among those that share it.
    pub(super) fn window_share(&self) -> usize {
        let Some(window) = self.window else { return 0 };
        let mut held = self.held_pages();
        held.sort_unstable_by_key(|pages| pages.start);
        let (mut share, mut counted) = (0, 0);
        for Range { start, end } in held {
            let pages = self.window_table().pages(start.max(counted)..end);
            share += pages.map(|page| Allocation::share(page, window.page)).sum::<usize>();
            counted = counted.max(end);
        }
        share
    }

    /// Whether the window at an earlier `len` has pages that the present one has not.
    pub(super) fn has_left_window_of(&self, len: usize) -> bool {
        self.kept_pages(len).start < self.kept_pages(self.len).start
    }

    /// The pages of its own window, and then of each [`SnapshotKind`]'s.
    fn held_pages(&self) -> [Range<usize>; 3] {
        let [prompt, divergence] = SnapshotKind::ALL.map(|it| self.snapshot(it).map(|it| it.len));
        [Some(self.len), prompt, divergence].map(|len| self.kept_pages(len.unwrap_or(0)))
    }

    fn kept_pages(&self, len: usize) -> Range<usize> {
        self.window.map_or(0..0, |window| window.kept(len))
    }

    fn window_table(&self) -> &PageTable {
        &self.tables[PageKind::Window as usize]
    }
}
