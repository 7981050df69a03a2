//! A conversation's KV cache as bytes, and back.
//!
//! A page is its heads and any indexer's keys, layer by layer, then any routes, without the padding
//! that depends on the machine. The global layers' pages come first.
//!
//! A model with recurrent or windowed layers goes on with a count of states: its
//! own, and perhaps a snapshot.

use std::{
    io::{self, Read, Write},
    iter::repeat_n,
    ops::Range,
    time::Instant,
};

use bevy_ecs::system::RunSystemOnce;
use ganglion_kernels::{HeadPage, Kernels, KvFormat, MAX_KEY_DIM, PAGE_POSITIONS};
use ganglion_model::Manifest;
use ganglion_plan::{IndexPage, PageKind, RouteLayout, StateShape, head_page};

use crate::{
    Owner, Priority, Runtime,
    kv::{KvCache, Snapshot, SnapshotKind, State, read_count},
    sequences::{Admitted, Idle, MemoryPool, Rank, Sequence, Ticket},
    step::CurrentPlan,
    weights::{Model, Models},
};

/// Raise this with any change to the layout of a page, or to the bits that a layer computes.
const REVISION: u32 = 2;
const COUNT_BYTES: u64 = size_of::<u64>() as u64;

/// The keys and values of a conversation's tokens, from [`Runtime::saved_kv`].
pub struct SavedKv<'a> {
    tokens: &'a [u32],
    kv: &'a KvCache,
    layout: Layout,
    /// Each with the pages of its window that no earlier one has.
    states: Vec<(Snapshot, Range<usize>)>,
}

impl<'a> SavedKv<'a> {
    /// Of some `tokens`, those that `kv` has.
    pub(crate) fn new(tokens: &'a [u32], kv: &'a KvCache, layout: Layout) -> Self {
        let (len, mut states) = (kv.len(), Vec::new());
        if layout.state_bytes > 0 {
            let (current, pages) = (kv.snapshot_at(len), kv.window_pages(len));
            let snapshot = kv.snapshot(SnapshotKind::Prompt).filter(|it| !it.is_same(&current));
            states.push((current, pages.clone()));
            states.extend(snapshot.map(|it| (it.clone(), before(kv.window_pages(it.len), &pages))));
        }
        Self { tokens: &tokens[..len], kv, layout, states }
    }

    /// The least and the greatest of the lengths that each state, once read, can be cut back to.
    pub(crate) fn reaches(&self) -> [[usize; 2]; 2] {
        let reach = |(Snapshot { len, state }, _): &(Snapshot, _)| {
            let has_left_window = self.kv.window_pages(*len).start > 0;
            let least = if has_left_window { len.saturating_sub(StateShape::LAG) } else { 0 };
            [state.as_ref().map_or(least, |it| it.earliest().max(least)), *len]
        };
        [self.states.first(), self.states.last()].map(|it| it.map_or([0, self.tokens.len()], reach))
    }

    /// The tokens that have been computed.
    pub fn tokens(&self) -> &[u32] {
        self.tokens
    }

    /// How much [`write_to`](Self::write_to) writes.
    pub fn len_bytes(&self) -> u64 {
        let window_pages = self.states.iter().map(|(_, pages)| pages.len()).sum();
        self.layout.len_bytes(self.tokens.len(), self.states.len(), window_pages)
    }

    /// Writes the keys and values, a few kibibytes at a time.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        self.write_pages(PageKind::Global, 0..self.tokens.len().div_ceil(PAGE_POSITIONS), out)?;
        if !self.states.is_empty() {
            write_count(self.states.len(), out)?;
        }
        for (Snapshot { len, state }, pages) in &self.states {
            write_count(*len, out)?;
            if !self.layout.heads(PageKind::Window).is_empty() {
                write_count(pages.start, out)?;
                self.write_pages(PageKind::Window, pages.clone(), out)?;
            }
            state.iter().try_for_each(|state| state.write_to(*len, out))?;
        }
        Ok(())
    }

    fn write_pages(
        &self,
        kind: PageKind,
        indices: Range<usize>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let (heads, zeros, mut copy) = (self.layout.heads(kind), [0.0; MAX_KEY_DIM], Vec::new());
        for index in indices.filter(|_| self.layout.page_bytes(kind) > 0) {
            let mut page = self.kv.page(kind, index);
            for &part in heads {
                copy.clear();
                copy.extend(page.split_off(..part.bytes()).unwrap_or_default());
                // The rest of the last page may have been copied from another conversation.
                match part {
                    PagePart::Head(head) => {
                        let zeros = &zeros[..head.head_dim];
                        for position in self.tokens.len()..(index + 1) * PAGE_POSITIONS {
                            Kernels::SCALAR.store_kv(head, &mut copy, position, zeros, zeros);
                        }
                    }
                    PagePart::Index(keys) => copy[keys.used(index, self.tokens.len())..].fill(0),
                }
                out.write_all(&copy)?;
            }
            if let Some(routes) = self.layout.routes(kind) {
                let count = self.tokens.len() - index * PAGE_POSITIONS;
                out.write_all(&routes.of_first(count, self.kv.page(kind, index)))?;
            }
        }
        Ok(())
    }
}

fn write_count(count: usize, out: &mut impl Write) -> io::Result<()> {
    out.write_all(&(count as u64).to_le_bytes())
}

#[derive(Clone, Copy)]
enum PagePart {
    Head(HeadPage),
    Index(IndexPage),
}

impl PagePart {
    fn bytes(self) -> usize {
        match self {
            Self::Head(head) => head.bytes(),
            Self::Index(keys) => keys.bytes(),
        }
    }
}

/// The sizes of the parts of a model's saved caches.
#[derive(Clone)]
pub(crate) struct Layout {
    /// Each part of a page in order, by [`PageKind`].
    heads: [Vec<PagePart>; 2],
    routes: Option<RouteLayout>,
    /// The size of a state, less its window's pages. It is zero if the model saves none.
    state_bytes: u64,
}

impl Layout {
    pub fn of(Model { layers, footprint, kv, .. }: &Model) -> Self {
        let heads = PageKind::ALL.map(|kind| {
            let specs =
                layers.iter().filter(|it| it.kv.kind == kind).filter_map(|it| it.attention());
            let parts = |it| {
                let heads =
                    repeat_n(PagePart::Head(head_page(it, footprint.kv)), it.cached_heads());
                heads.chain(IndexPage::of(it, footprint.kv).map(PagePart::Index))
            };
            specs.flat_map(parts).collect()
        });
        let counts = u64::from(footprint.needs_snapshots()) + u64::from(footprint.window.is_some());
        let state_bytes = counts * COUNT_BYTES + State::saved_bytes(kv);
        Self { heads, routes: footprint.routes, state_bytes }
    }

    fn heads(&self, kind: PageKind) -> &[PagePart] {
        &self.heads[kind as usize]
    }

    fn routes(&self, kind: PageKind) -> Option<RouteLayout> {
        self.routes.filter(|_| kind == PageKind::Global)
    }

    fn page_bytes(&self, kind: PageKind) -> usize {
        let heads: usize = self.heads(kind).iter().map(|head| head.bytes()).sum();
        heads + self.routes(kind).map_or(0, |routes| routes.bytes().len())
    }

    /// The size of a cache of `tokens`, with this many `states` if the model saves any.
    fn len_bytes(&self, tokens: usize, states: usize, window_pages: usize) -> u64 {
        let pages =
            |kind, count: usize| (count as u64).saturating_mul(self.page_bytes(kind) as u64);
        let count = if self.state_bytes > 0 { COUNT_BYTES } else { 0 };
        pages(PageKind::Global, tokens.div_ceil(PAGE_POSITIONS))
            .saturating_add(count + states as u64 * self.state_bytes)
            .saturating_add(pages(PageKind::Window, window_pages))
    }
}

impl Runtime {
    /// A number that two runtimes share only if one can use the other's saved KV caches.
    pub fn kv_fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The least size of a saved KV cache of this many tokens, which is without a snapshot.
    pub fn kv_bytes(&self, tokens: usize) -> u64 {
        let window_pages = self.model().footprint.window.map_or(0, |it| it.needed(tokens).len());
        Layout::of(self.model()).len_bytes(tokens, 1, window_pages)
    }

    /// What a snapshot may add to that, besides the pages of its window. It is zero unless the
    /// model has recurrent or windowed layers.
    pub fn snapshot_bytes(&self) -> u64 {
        Layout::of(self.model()).state_bytes
    }

    /// Whether the model has layers that keep only a sliding window of their keys and values.
    pub fn has_window(&self) -> bool {
        self.model().footprint.window.is_some()
    }

    /// How much memory all the KV caches take now, with their states and snapshots.
    pub fn kv_memory(&mut self) -> usize {
        let world = self.app.world_mut();
        world.query::<&Model>().iter(world).map(|model| model.kv.in_use()).sum()
    }

    /// The KV cache of `owner`'s latest request, live or over, if it has been kept.
    pub fn saved_kv(&mut self, owner: &Owner) -> Option<SavedKv<'_>> {
        let layout = Layout::of(self.model());
        let world = self.app.world_mut();
        let mut sequences = world.query::<(&Ticket, &Sequence, &KvCache)>();
        let own = sequences
            .iter(world)
            .filter(|(ticket, _, kv)| ticket.belongs_to(owner) && kv.len() > 0);
        let (_, sequence, kv) = own.max_by_key(|(ticket, ..)| ticket.number)?;
        Some(SavedKv::new(&sequence.tokens, kv, layout))
    }

    /// Reads a KV cache of `tokens` that was saved with this [fingerprint](Self::kv_fingerprint),
    /// for `owner`'s next request to start from. It is kept only if `verify` then passes.
    ///
    /// Returns false, having read nothing, if the context or the budget has no room for it.
    ///
    /// # Errors
    ///
    /// If `from` or `verify` fails, or the system refuses memory.
    pub fn restore_kv<R: Read>(
        &mut self,
        owner: &Owner,
        tokens: Vec<u32>,
        from: &mut R,
        verify: impl FnOnce(&mut R) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some(kv) = self.read_kv(tokens.len(), from)? else { return Ok(false) };
        verify(from)?;

        self.tickets += 1;
        let world = self.app.world_mut();
        let sequence = Sequence::new(world.resource::<Models>().main, tokens);
        let rank = Rank::new(Priority::default(), self.tickets, self.tickets);
        let ticket = Ticket::new(rank, None, owner.downgrade());
        world.spawn((sequence, kv, ticket, Idle { since: Instant::now(), is_reply: false }));
        Ok(true)
    }

    /// Reads a KV cache of `len` tokens, if there is room for it. Without states, it can be the start of a longer one.
    pub(crate) fn read_kv(
        &mut self,
        len: usize,
        from: &mut impl Read,
    ) -> io::Result<Option<KvCache>> {
        if !self.make_room_for(len) {
            return Ok(None);
        }
        let mut kv = KvCache::default();
        self.read_pages(&mut kv, PageKind::Global, 0..len.div_ceil(PAGE_POSITIONS), from)?;
        kv.advance(len);
        if self.model().footprint.needs_snapshots() {
            self.restore_states(&mut kv, from)?;
        }
        Ok(Some(kv))
    }

    /// Reads the state of `kv`, and any snapshot, which is kept only if it displaces no KV cache.
    fn restore_states(&mut self, kv: &mut KvCache, from: &mut impl Read) -> io::Result<()> {
        let count = read_count(from, 1..3)?;
        let (len, pages) = self.read_extent(kv.len()..kv.len() + 1, from)?;
        self.read_pages(kv, PageKind::Window, pages.clone(), from)?;
        kv.set_state(State::read(&self.model().kv, len, from)?);
        if count == 1 {
            return Ok(());
        }

        let (len, own) = self.read_extent(0..len + 1, from)?;
        let (pages, footprint) = (before(own, &pages), &self.model().footprint);
        let bytes = footprint.state + pages.len() * footprint.page_bytes(PageKind::Window);
        let taken = self.kv_memory();
        if self.set_aside(bytes, taken) {
            self.read_pages(kv, PageKind::Window, pages, from)?;
            let state = State::read(&self.model().kv, len, from)?;
            kv.set_snapshot(SnapshotKind::Prompt, Some(Snapshot { len, state }));
        } else {
            let pages = pages.len() * Layout::of(self.model()).page_bytes(PageKind::Window);
            let skipped = pages as u64 + State::saved_bytes(&self.model().kv);
            io::copy(&mut from.take(skipped), &mut io::sink())?;
        }
        Ok(())
    }

    /// Reads the length of a state, which must be among `lens`, and which pages its window has.
    fn read_extent(
        &self,
        lens: Range<usize>,
        from: &mut impl Read,
    ) -> io::Result<(usize, Range<usize>)> {
        let len = read_count(from, lens)?;
        let Some(window) = self.model().footprint.window else { return Ok((len, 0..0)) };
        let (kept, needed) = (window.kept(len), window.needed(len));
        Ok((len, read_count(from, kept.start..needed.start + 1)?..needed.end))
    }

    fn read_pages(
        &self,
        kv: &mut KvCache,
        kind: PageKind,
        indices: Range<usize>,
        from: &mut impl Read,
    ) -> io::Result<()> {
        let used = Layout::of(self.model()).page_bytes(kind);
        if used == 0 {
            return Ok(());
        }
        kv.reserve_pages(kind, indices.clone(), &self.model().kv)?;
        kv.pages_mut(kind, indices).try_for_each(|(_, page)| from.read_exact(&mut page[..used]))
    }

    /// Frees enough of the pool for the KV cache of this many `tokens`, unless live requests need it.
    fn make_room_for(&mut self, tokens: usize) -> bool {
        let footprint = self.model().footprint.clone();
        let world = self.app.world_mut();
        let mut live = world.query::<(&KvCache, &Admitted)>();
        let taken: usize = live.iter(world).map(|(kv, _)| footprint.kv_cache(kv.len())).sum();
        tokens <= world.resource::<CurrentPlan>().0.context
            && self.set_aside(footprint.kv_cache(tokens), taken)
    }

    /// Frees `bytes` of the pool, if that leaves enough to decode with beside what is `taken`.
    fn set_aside(&mut self, bytes: usize, taken: usize) -> bool {
        let spare =
            self.app.world_mut().run_system_once(|pool: MemoryPool| pool.kv_room().unwrap_or(0));
        let fits = taken + bytes <= spare.unwrap_or(0);
        if fits {
            self.free_up(bytes);
        }
        fits
    }

    pub(crate) fn model(&self) -> &Model {
        let world = self.app.world();
        world.entity(world.resource::<Models>().main).components::<&Model>()
    }
}

/// Those of a snapshot's `pages` that come before the `later` ones.
fn before(pages: Range<usize>, later: &Range<usize>) -> Range<usize> {
    pages.start..later.start.clamp(pages.start, pages.end)
}

/// FNV-1a, over all that decides a KV cache's bytes. The weights count through their checksums.
///
/// The `departures` from the reference are a replaced predictor's name, and whether a trained predictor
/// and an accelerator are used.
pub(crate) fn fingerprint(
    Manifest { architecture, layout, .. }: &Manifest,
    kv: KvFormat,
    departures: (Option<&str>, bool, bool),
) -> u64 {
    let described = serde_json::to_vec(&(REVISION, kv as u8, architecture, departures));
    let described = described.expect("an architecture is plain data");
    let checksums = layout.extents().flat_map(|(_, checksum)| checksum.to_le_bytes());
    described.into_iter().chain(checksums).fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
