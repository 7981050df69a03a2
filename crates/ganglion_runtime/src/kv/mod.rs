//! The KV cache: pages of positions and any recurrent state, shared by reference count.

mod pages;
mod snapshot;
mod state;
mod window;

use std::{io, ops::Range, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_flash::Pages;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{Footprint, PageKind, StateShape, WindowShape};
#[cfg(feature = "gpu")]
pub(crate) use pages::PageStamp;
use pages::{PagePool, PageTable};
pub(crate) use snapshot::{Allocation, Snapshot, SnapshotKind};
pub(crate) use state::{LayerState, Recurrence, State, read_count};

use crate::error::Error;

/// Allocates a model's KV pages and recurrent states, and counts those that exist.
pub(crate) struct KvPool {
    /// By [`PageKind`].
    pages: [PagePool; 2],
    window: Option<WindowShape>,
    state_bytes: usize,
    /// [`StateShape::all`].
    shapes: Vec<Option<StateShape>>,
    /// Cloned by each state.
    states: Arc<()>,
}

impl KvPool {
    pub fn new(footprint: &Footprint, shapes: Vec<Option<StateShape>>) -> Self {
        Self {
            pages: PageKind::ALL.map(|kind| PagePool::new(footprint.page_bytes(kind))),
            window: footprint.window,
            state_bytes: footprint.state,
            shapes,
            states: Arc::default(),
        }
    }

    /// The size of all the pages of one `kind`.
    pub fn pages_in_use(&self, kind: PageKind) -> usize {
        self.pages[kind as usize].in_use()
    }

    /// The size of all the pages and states.
    pub fn in_use(&self) -> usize {
        let pages: usize = self.pages.iter().map(PagePool::in_use).sum();
        pages + (Arc::strong_count(&self.states) - 1) * self.state_bytes
    }
}

/// The keys and values of a sequence's first [`len`](Self::len) tokens.
///
/// A page or a state that is shared is copied when one of its owners writes to it.
#[derive(Component, Default)]
pub(crate) struct KvCache {
    /// By [`PageKind`].
    tables: [PageTable; 2],
    len: usize,
    /// The shape of the sliding window, once any window page has been allocated.
    window: Option<WindowShape>,
    /// The state of the recurrent layers, if the model has any.
    state: Option<Arc<State>>,
    /// By [`SnapshotKind`].
    snapshots: [Option<Snapshot>; 2],
}

impl KvCache {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn holds_memory(&self) -> bool {
        self.tables.iter().any(|table| !table.is_empty()) || self.states().next().is_some()
    }

    /// Its size, with each page and state divided among the caches that share it. A window's old pages do not
    /// count, since they are dropped whenever memory is needed.
    pub fn share_of(&self, footprint: &Footprint) -> usize {
        let pages = self.tables[PageKind::Global as usize].pages(0..usize::MAX);
        let pages = pages.map(|page| Allocation::share(page, footprint.global_page));
        let states = self.states().map(|(state, _)| Allocation::share(state, footprint.state));
        pages.chain(states).sum::<usize>() + self.window_share()
    }

    /// Counts `count` more positions as written.
    pub fn advance(&mut self, count: usize) {
        self.len += count;
    }

    /// The greatest length, up to `len`, that it can be rolled back to.
    pub fn reach(&self, len: usize) -> usize {
        let mut len = len.min(self.len);
        loop {
            if self.state.is_some() {
                len = self.state_for(len).map_or(0, |(_, len)| len);
            }
            match self.window_reach(len) {
                shorter if shorter < len => len = shorter,
                _ => return len,
            }
        }
    }

    /// Rolls back to its [reach](Self::reach) for `len`. The later pages stay allocated, to be written again.
    pub fn rewind(&mut self, len: usize) {
        Snapshot { len: self.len, state: self.state } = self.snapshot_at(self.reach(len));
        let len = self.len;
        for slot in &mut self.snapshots {
            let kept = slot.take().filter(|it| it.state.iter().all(|it| it.earliest() <= len));
            *slot = kept.map(|snapshot| Snapshot { len: snapshot.len.min(len), ..snapshot });
        }
    }

    /// A cache of the first `len` positions that shares these pages. `len` must be within its [reach](Self::reach).
    pub fn prefix(&self, len: usize) -> Self {
        let mut prefix = Self {
            tables: self.tables.each_ref().map(|it| it.prefix(len.div_ceil(PAGE_POSITIONS))),
            state: self.state.clone(),
            snapshots: self.snapshots.clone(),
            ..*self
        };
        prefix.rewind(len);
        prefix
    }

    /// How much [`Self::reserve`] would allocate.
    pub fn bytes_short(&self, count: usize, footprint: &Footprint) -> usize {
        let pages = PageKind::ALL.map(|kind| match footprint.page_bytes(kind) {
            0 => 0,
            bytes => bytes * self.tables[kind as usize].short(self.next_pages(count)),
        });
        pages.iter().sum::<usize>() + if self.owns_state() { 0 } else { footprint.state }
    }

    /// Makes the next `count` positions writable.
    pub fn reserve(&mut self, count: usize, pool: &KvPool) -> Result<(), Error> {
        for kind in PageKind::ALL {
            self.reserve_pages(kind, self.next_pages(count), pool).map_err(Error::memory)?;
        }
        if pool.state_bytes > 0 && !self.owns_state() {
            let state = State::new(pool, self.state.as_deref()).map_err(Error::memory)?;
            self.state = Some(Arc::new(state));
        }
        Ok(())
    }

    /// The pages that the next `count` positions lie in.
    pub fn next_memory(&self, count: usize) -> impl Iterator<Item = &Pages> + Send {
        let pages = self.tables.iter().flat_map(move |table| table.pages(self.next_pages(count)));
        pages.map(|page| &page.memory)
    }

    /// Makes the pages of these `indices` writable.
    pub fn reserve_pages(
        &mut self,
        kind: PageKind,
        indices: Range<usize>,
        pool: &KvPool,
    ) -> io::Result<()> {
        self.window = pool.window;
        self.tables[kind as usize].reserve(indices, &pool.pages[kind as usize])
    }

    /// The indices of the pages that the next `count` positions lie in.
    pub fn next_pages(&self, count: usize) -> Range<usize> {
        self.len / PAGE_POSITIONS..(self.len + count).div_ceil(PAGE_POSITIONS)
    }

    pub fn page(&self, kind: PageKind, index: usize) -> &[u8] {
        &self.tables[kind as usize].page(index).memory
    }

    #[cfg(feature = "gpu")]
    pub fn page_stamp(&self, kind: PageKind, index: usize) -> PageStamp {
        self.tables[kind as usize].page(index).stamp
    }

    /// The pages of these `indices`, which must have been reserved, each with its index.
    pub fn pages_mut(
        &mut self,
        kind: PageKind,
        indices: Range<usize>,
    ) -> impl Iterator<Item = (usize, &mut [u8])> + Send {
        self.tables[kind as usize].bytes_mut(indices)
    }

    /// The part of its state that has this `index` in [`StateShape::all`], which must have been reserved.
    pub fn state_mut(&mut self, index: usize) -> Result<&mut LayerState> {
        let state = self.state.as_mut().and_then(Arc::get_mut).and_then(|it| it.layer_mut(index));
        Ok(state.ok_or("a recurrent layer has no state of its own")?)
    }

    /// Sets a `state` that is valid for its length.
    pub fn set_state(&mut self, state: Option<Arc<State>>) {
        self.state = state;
    }

    fn owns_state(&self) -> bool {
        self.state.as_ref().is_some_and(|state| Arc::strong_count(state) == 1)
    }

    /// Each of its states, with the greatest length that the state is valid for. The current state is last.
    fn states(&self) -> impl Iterator<Item = (&Arc<State>, usize)> {
        let snapshots = self.snapshots.iter().flatten();
        let snapshots = snapshots.filter_map(|it| Some((it.state.as_ref()?, it.len)));
        snapshots.chain(self.state.iter().map(|state| (state, self.len)))
    }

    /// The state that is valid for the greatest length up to `len`, and that length.
    fn state_for(&self, len: usize) -> Option<(&Arc<State>, usize)> {
        let states = self.states().map(|(state, most)| (state, most.min(len)));
        states.filter(|(state, len)| state.earliest() <= *len).max_by_key(|&(_, len)| len)
    }
}
