//! A conversation's KV cache as bytes.
//!
//! A page is its heads and any indexer's keys, layer by layer, then any routes, without the padding
//! that depends on the machine. The global layers' pages come first.
//!
//! A model with recurrent or windowed layers goes on with a count of states: its
//! own, and perhaps a snapshot.

use std::{
    io::{self, Write},
    iter::repeat_n,
    ops::Range,
};

use ganglion_kernels::{HeadPage, Kernels, KvFormat, MAX_KEY_DIM, PAGE_POSITIONS};
use ganglion_model::Manifest;
use ganglion_plan::{IndexPage, PageKind, RouteLayout, StateShape, head_page};

use crate::{
    kv::{KvCache, Snapshot, SnapshotKind, State},
    weights::Model,
};

/// Raise this with any change to the layout of a page, or to the bits that a layer computes.
const REVISION: u32 = 2;
const COUNT_BYTES: u64 = size_of::<u64>() as u64;

/// The keys and values of a conversation's tokens, from [`Runtime::saved_kv`](crate::Runtime::saved_kv).
pub struct SavedKv<'a> {
    tokens: &'a [u32],
    kv: &'a KvCache,
    layout: Layout,
    /// Each with the pages of its window that no earlier one has.
    states: Vec<(Snapshot, Range<usize>)>,
}

impl<'a> SavedKv<'a> {
    /// The saved form of `kv`, with the prefix of `tokens` that it has computed.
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

    /// For each saved state, the minimum and maximum lengths that it can be rolled back to after loading.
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

    /// The number of bytes that [`write_to`](Self::write_to) writes.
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
    pub state_bytes: u64,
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

    pub fn page_bytes(&self, kind: PageKind) -> usize {
        let heads: usize = self.heads(kind).iter().map(|head| head.bytes()).sum();
        heads + self.routes(kind).map_or(0, |routes| routes.bytes().len())
    }

    /// The size of a cache of `tokens`, with this many `states` if the model saves any.
    pub fn len_bytes(&self, tokens: usize, states: usize, window_pages: usize) -> u64 {
        let pages =
            |kind, count: usize| (count as u64).saturating_mul(self.page_bytes(kind) as u64);
        let count = if self.state_bytes > 0 { COUNT_BYTES } else { 0 };
        pages(PageKind::Global, tokens.div_ceil(PAGE_POSITIONS))
            .saturating_add(count + states as u64 * self.state_bytes)
            .saturating_add(pages(PageKind::Window, window_pages))
    }
}

/// Those of a snapshot's `pages` that come before the `later` ones.
pub(crate) fn before(pages: Range<usize>, later: &Range<usize>) -> Range<usize> {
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
