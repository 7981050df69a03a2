//! The KV cache: pages of positions and any recurrent state, shared by reference count.

mod state;

use std::{ops::Range, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_flash::Pages;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{Footprint, StateShape};
use state::State;
pub(crate) use state::{Snapshot, SnapshotKind, read_count};

use crate::error::Error;

/// Where a model's KV pages and recurrent states come from. It counts those that exist.
pub(crate) struct KvPool {
    page_bytes: usize,
    state_bytes: usize,
    /// The shape of each layer's state, if it is recurrent.
    shapes: Vec<Option<StateShape>>,
    /// Cloned by each page.
    pages: Arc<()>,
    /// Cloned by each state.
    states: Arc<()>,
}

impl KvPool {
    pub fn new(footprint: &Footprint, shapes: Vec<Option<StateShape>>) -> Self {
        let (pages, states) = Default::default();
        Self { page_bytes: footprint.kv_page, state_bytes: footprint.state, shapes, pages, states }
    }

    /// The size of all the pages.
    pub fn pages_in_use(&self) -> usize {
        (Arc::strong_count(&self.pages) - 1) * self.page_bytes
    }

    /// The size of those, and of all the states and snapshots.
    pub fn in_use(&self) -> usize {
        self.pages_in_use() + (Arc::strong_count(&self.states) - 1) * self.state_bytes
    }
}

/// Every layer's keys and values for [`PAGE_POSITIONS`] positions.
struct KvPage {
    memory: Pages,
    _counted: Arc<()>,
}

/// The keys and values of a sequence's first [`len`](Self::len) tokens.
///
/// A page or a state that is shared is copied when one of its owners writes to it.
#[derive(Component, Default)]
pub(crate) struct KvCache {
    pages: Vec<Arc<KvPage>>,
    len: usize,
    /// That of the recurrent layers, if the model has any.
    state: Option<Arc<State>>,
    /// Earlier states, by [`SnapshotKind`].
    snapshots: [Option<Snapshot>; 2],
}

impl KvCache {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn holds_pages(&self) -> bool {
        !self.pages.is_empty()
    }

    /// Its size, with each page and state divided among those that share it.
    pub fn share_of(&self, footprint: &Footprint) -> usize {
        let pages = self.pages.iter().map(|page| footprint.kv_page / Arc::strong_count(page));
        pages
            .chain(self.states().map(|(state, _)| footprint.state / Arc::strong_count(state)))
            .sum()
    }

    /// Counts `count` more positions as written.
    pub fn advance(&mut self, count: usize) {
        self.len += count;
    }

    /// The greatest length, up to `len`, that it can be cut back to.
    pub fn reach(&self, len: usize) -> usize {
        match self.state {
            Some(_) => self.state_for(len).map_or(0, |(_, len)| len),
            None => self.len.min(len),
        }
    }

    /// Forgets the positions from its [reach](Self::reach) for `len` on. Their pages stay, to be
    /// written again.
    pub fn rewind(&mut self, len: usize) {
        let len = self.reach(len);
        (self.state, self.len) = (self.state_for(len).map(|(state, _)| Arc::clone(state)), len);
        for slot in &mut self.snapshots {
            let kept = slot.take().filter(|snapshot| snapshot.state.earliest() <= len);
            *slot = kept.map(|snapshot| Snapshot { len: snapshot.len.min(len), ..snapshot });
        }
    }

    /// A cache of the first `len` positions, on the same pages. It must [reach](Self::reach) that.
    pub fn prefix(&self, len: usize) -> Self {
        let mut prefix = Self {
            pages: self.pages[..len.div_ceil(PAGE_POSITIONS)].to_vec(),
            len: self.len,
            state: self.state.clone(),
            snapshots: self.snapshots.clone(),
        };
        prefix.rewind(len);
        prefix
    }

    /// How much [`Self::reserve`] would allocate.
    pub fn bytes_short(&self, count: usize, footprint: &Footprint) -> usize {
        let short = self.page_range(count).filter(|&index| !self.owns_page(index));
        short.count() * footprint.kv_page + if self.owns_state() { 0 } else { footprint.state }
    }

    /// Makes the next `count` positions writable.
    pub fn reserve(&mut self, count: usize, pool: &KvPool) -> Result<(), Error> {
        self.reserve_pages(count, pool)?;
        if pool.state_bytes > 0 && !self.owns_state() {
            let state = State::new(pool, self.state.as_deref()).map_err(Error::memory)?;
            self.state = Some(Arc::new(state));
        }
        Ok(())
    }

    pub fn reserve_pages(&mut self, count: usize, pool: &KvPool) -> Result<(), Error> {
        for index in self.page_range(count) {
            if self.owns_page(index) {
                continue;
            }
            let mut memory = Pages::new(pool.page_bytes).map_err(Error::memory)?;
            memory.populate();
            if let Some(shared) = self.pages.get(index) {
                memory.copy_from_slice(&shared.memory);
            }
            let page = Arc::new(KvPage { memory, _counted: Arc::clone(&pool.pages) });
            match self.pages.get_mut(index) {
                Some(shared) => *shared = page,
                None => self.pages.push(page),
            }
        }
        Ok(())
    }

    pub fn page(&self, index: usize) -> &[u8] {
        &self.pages[index].memory
    }

    /// The pages of the next `count` positions, which must have been reserved, with their indices.
    pub fn next_pages(&mut self, count: usize) -> impl Iterator<Item = (usize, &mut [u8])> + Send {
        let pages = self.page_range(count);
        let writable = self.pages[pages.clone()]
            .iter_mut()
            .map(|page| Arc::get_mut(page).expect("the page is reserved"));
        pages.zip(writable.map(|page| &mut *page.memory))
    }

    /// Its state, if that has been reserved.
    pub fn state_mut(&mut self) -> Option<&mut State> {
        self.state.as_mut().and_then(Arc::get_mut)
    }

    /// Its state as it is now.
    pub fn current(&self) -> Option<Snapshot> {
        self.state.clone().map(|state| Snapshot { state, len: self.len })
    }

    /// Takes on a `state` that is good for its length.
    pub fn set_state(&mut self, state: Arc<State>) {
        self.state = Some(state);
    }

    pub fn snapshot(&self, kind: SnapshotKind) -> Option<&Snapshot> {
        self.snapshots[kind as usize].as_ref()
    }

    pub fn take_snapshot(&mut self, kind: SnapshotKind) {
        self.set_snapshot(kind, self.current());
    }

    /// Replaces a snapshot, and returns the old one.
    pub fn set_snapshot(&mut self, kind: SnapshotKind, new: Option<Snapshot>) -> Option<Snapshot> {
        std::mem::replace(&mut self.snapshots[kind as usize], new)
    }

    /// The pages that the next `count` positions lie in.
    fn page_range(&self, count: usize) -> Range<usize> {
        self.len / PAGE_POSITIONS..(self.len + count).div_ceil(PAGE_POSITIONS)
    }

    fn owns_page(&self, index: usize) -> bool {
        self.pages.get(index).is_some_and(|page| Arc::strong_count(page) == 1)
    }

    fn owns_state(&self) -> bool {
        self.state.as_ref().is_some_and(|state| Arc::strong_count(state) == 1)
    }

    /// Each of its states, with the greatest length that it is good for. The current one is last.
    fn states(&self) -> impl Iterator<Item = (&Arc<State>, usize)> {
        let snapshots = self.snapshots.iter().flatten().map(|it| (&it.state, it.len));
        snapshots.chain(self.state.iter().map(|state| (state, self.len)))
    }

    /// The state that is good for the greatest length up to `len`, and that length.
    fn state_for(&self, len: usize) -> Option<(&Arc<State>, usize)> {
        let states = self.states().map(|(state, most)| (state, most.min(len)));
        states.filter(|(state, len)| state.earliest() <= *len).max_by_key(|&(_, len)| len)
    }
}
