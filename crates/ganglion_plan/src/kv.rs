//! The layout of attention layers' keys and values in KV cache pages.
//!
//! Global layers keep every position, and sliding-window layers only the latest. Each kind has its own
//! pages, so that pages which have left the window can be freed.

use std::ops::Range;

use ganglion_flash::page_size;
use ganglion_kernels::{HeadPage, KvFormat, PAGE_POSITIONS};
use ganglion_model::{Architecture, Attention, Indexer, KvSource};

use crate::StateShape;

/// The layers that a KV page is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PageKind {
    /// Layers that attend to every earlier position.
    #[default]
    Global,
    /// Layers with sliding-window attention.
    Window,
}

impl PageKind {
    /// Both kinds.
    pub const ALL: [Self; 2] = [Self::Global, Self::Window];
}

/// Where the key and value heads that a layer attends to are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvPlace {
    /// The kind of page that holds them.
    pub kind: PageKind,
    /// Their byte offset in each such page.
    pub offset: usize,
}

/// The sizes of a model's KV pages, and each layer's place in them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KvLayout {
    /// Indexed by layer. The entry of a layer without attention is meaningless.
    pub places: Vec<KvPlace>,
    /// The size of a page of the global layers, which is zero if there are none.
    pub global_page: usize,
    /// The bytes of a global page that the heads take, before routes and padding.
    pub global_heads: usize,
    /// The windowed layers, if there are any.
    pub window: Option<WindowShape>,
}

impl KvLayout {
    /// The layout for an `architecture` whose keys and values are stored in this `format`.
    pub fn of(architecture: &Architecture, format: KvFormat) -> Self {
        let is_own = |attention: &&Attention| attention.kv != KvSource::Target;
        let layers = || architecture.layers.iter().map(|it| it.mixer.attention().filter(is_own));
        // Keys are needed for as far back as any layer that shares them looks.
        let mut spans = vec![0; architecture.layers.len()];
        for (index, attention) in layers().enumerate().filter_map(|(at, it)| Some((at, it?))) {
            let owner = if let KvSource::Layer(source) = attention.kv { source } else { index };
            spans[owner] = spans[owner].max(attention.window.unwrap_or(usize::MAX));
        }

        let (mut places, mut bytes) = (Vec::<KvPlace>::new(), [0; 2]);
        for (attention, &span) in layers().zip(&spans) {
            places.push(match attention {
                None => KvPlace::default(),
                Some(&Attention { kv: KvSource::Layer(source), .. }) => places[source],
                Some(attention) => {
                    let kind = if span == usize::MAX { PageKind::Global } else { PageKind::Window };
                    let offset = bytes[kind as usize];
                    bytes[kind as usize] += attention.kv_heads
                        * head_page(attention, format).bytes()
                        + IndexPage::of(attention, format).map_or(0, IndexPage::bytes);
                    KvPlace { kind, offset }
                }
            });
        }
        let [global_page, page] = bytes.map(|bytes| bytes.next_multiple_of(page_size()));
        let longest = spans.into_iter().filter(|span| (1..usize::MAX).contains(span)).max();
        let window = longest.map(|span| WindowShape { span, page });
        Self { places, global_page, global_heads: bytes[PageKind::Global as usize], window }
    }
}

/// Where a KV page stores a sparse-attention indexer's keys, after its layer's heads. A page holds the
/// keys of the blocks that end in it, as floats.
#[derive(Clone, Copy, Debug)]
pub struct IndexPage {
    /// The byte offset from the layer's [`KvPlace`].
    offset: usize,
    indexer: Indexer,
}

impl IndexPage {
    /// The index page of a layer with this `attention`, if it has an indexer.
    pub fn of(attention: &Attention, format: KvFormat) -> Option<Self> {
        let offset = attention.kv_heads * head_page(attention, format).bytes();
        Some(Self { offset, indexer: attention.indexer? })
    }

    /// The size of a page's indexer keys, rounded up so that the next layer's heads start on a cache line.
    pub fn bytes(self) -> usize {
        (PAGE_POSITIONS.div_ceil(self.indexer.block) * self.key_bytes()).next_multiple_of(64)
    }

    /// The index of the page that holds the key of `block`, and the key's byte range from the layer's
    /// [`KvPlace`].
    pub fn place(self, block: usize) -> (usize, Range<usize>) {
        let last = (block + 1) * self.indexer.block - 1;
        let start = self.offset + last % PAGE_POSITIONS / self.indexer.block * self.key_bytes();
        (last / PAGE_POSITIONS, start..start + self.key_bytes())
    }

    /// How many bytes of indexer keys page number `index` holds, for a sequence of `len` positions.
    pub fn used(self, index: usize, len: usize) -> usize {
        let blocks = |positions: usize| positions.min(len) / self.indexer.block;
        (blocks((index + 1) * PAGE_POSITIONS) - blocks(index * PAGE_POSITIONS)) * self.key_bytes()
    }

    fn key_bytes(self) -> usize {
        self.indexer.head_dim * size_of::<f32>()
    }
}

/// Where a global page keeps the experts that its positions chose, after its heads.
///
/// They are `[layers][positions][active]` little-endian 16-bit numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteLayout {
    offset: usize,
    layers: usize,
    /// The size of one position's experts in one layer.
    stride: usize,
}

impl RouteLayout {
    /// `None` unless the `architecture` has routers, and 16 bits can number their experts.
    pub(crate) fn of(architecture: &Architecture, format: KvFormat) -> Option<Self> {
        let routers = || architecture.layers.iter().filter_map(|layer| layer.ffn.routing);
        u16::try_from(routers().map(|it| it.experts).max()?).ok()?;
        Some(Self {
            offset: KvLayout::of(architecture, format).global_heads,
            layers: architecture.layers.len(),
            stride: routers().map(|it| it.active).max()? * size_of::<u16>(),
        })
    }

    /// The byte range of a page that holds the routes.
    pub fn bytes(self) -> Range<usize> {
        self.offset..self.place(self.layers, 0).start
    }

    /// A copy of the routes in `page`, zeroed for all but the first `count` positions.
    pub fn of_first(self, count: usize, page: &[u8]) -> Vec<u8> {
        let mut copy = page[self.bytes()].to_vec();
        for layer in copy.chunks_mut(PAGE_POSITIONS * self.stride) {
            layer[count.min(PAGE_POSITIONS) * self.stride..].fill(0);
        }
        copy
    }

    /// The byte range of a page that holds one position's experts in one layer.
    pub fn place(self, layer: usize, position: usize) -> Range<usize> {
        let start =
            self.offset + (layer * PAGE_POSITIONS + position % PAGE_POSITIONS) * self.stride;
        start..start + self.stride
    }
}

/// The dimensions of the KV cache of the sliding-window layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowShape {
    /// The longest window of any layer, in positions, including the token's own.
    pub span: usize,
    /// The size of a page, for all those layers.
    pub page: usize,
}

impl WindowShape {
    /// The pages that a sequence of `len` positions needs for its next token.
    pub fn needed(self, len: usize) -> Range<usize> {
        (len + 1).saturating_sub(self.span) / PAGE_POSITIONS..len.div_ceil(PAGE_POSITIONS)
    }

    /// The pages that a sequence of `len` positions keeps, so that it can be rolled back as far as a
    /// recurrent state can.
    pub fn kept(self, len: usize) -> Range<usize> {
        self.needed(len.saturating_sub(StateShape::LAG)).start..self.needed(len).end
    }

    /// The maximum number of pages spanned by the [kept](Self::kept) positions and the rows of a pass
    /// that verifies draft tokens.
    pub fn most_pages(self) -> usize {
        let positions = StateShape::LAG + (self.span - 1) + StateShape::LAG;
        // The first position may be the last of its page.
        1 + (positions - 1).div_ceil(PAGE_POSITIONS)
    }

    /// The size of the pages that `rows` more positions after `len` push out of the window.
    pub fn passed_bytes(self, len: usize, rows: usize) -> usize {
        (self.kept(len + rows).start - self.kept(len).start) * self.page
    }
}

/// The layout of each of a layer's heads in a page of the KV cache.
pub fn head_page(attention: &Attention, format: KvFormat) -> HeadPage {
    HeadPage { format, head_dim: attention.head_dim, latent: attention.latent().map(|it| it.rank) }
}
