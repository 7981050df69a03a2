//! How attention layers' keys and values lie in pages.
//!
//! Global layers keep every position, and layers with a sliding window only the latest. Each kind
//! has pages of its own, so that the old ones of a window can be freed.

use std::ops::Range;

use ganglion_flash::page_size;
use ganglion_kernels::{HeadPage, KvFormat, PAGE_POSITIONS};
use ganglion_model::{Architecture, Attention, Indexer, KvSource};

use crate::StateShape;

/// The layers that a KV page is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PageKind {
    /// Those whose every position stays in view.
    #[default]
    Global,
    /// Those that are seen only through a sliding window.
    Window,
}

impl PageKind {
    /// Both kinds.
    pub const ALL: [Self; 2] = [Self::Global, Self::Window];
}

/// Where the heads that a layer attends to are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvPlace {
    /// The pages that they are in.
    pub kind: PageKind,
    /// Where they start in each of those, in bytes.
    pub offset: usize,
}

/// The sizes of a model's KV pages, and each layer's place in them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KvLayout {
    /// By layer. That of a layer without attention means nothing.
    pub places: Vec<KvPlace>,
    /// The size of a page of the global layers, which is zero if there are none.
    pub global_page: usize,
    /// How much of that their heads take.
    pub global_heads: usize,
    /// The windowed layers, if there are any.
    pub window: Option<WindowShape>,
}

impl KvLayout {
    /// That of an `architecture`, in this `format`.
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

/// Where a page keeps an indexer's keys, after its layer's heads. It has those of the blocks that end
/// in it, as floats.
#[derive(Clone, Copy, Debug)]
pub struct IndexPage {
    /// Bytes from the layer's place.
    offset: usize,
    indexer: Indexer,
}

impl IndexPage {
    /// That of a layer with this `attention`, if it has an indexer.
    pub fn of(attention: &Attention, format: KvFormat) -> Option<Self> {
        let offset = attention.kv_heads * head_page(attention, format).bytes();
        Some(Self { offset, indexer: attention.indexer? })
    }

    /// The size of a page's keys, which keeps the next layer's heads in whole cache lines.
    pub fn bytes(self) -> usize {
        (PAGE_POSITIONS.div_ceil(self.indexer.block) * self.key_bytes()).next_multiple_of(64)
    }

    /// The page that has the key of a `block`, and its bytes from the layer's place.
    pub fn place(self, block: usize) -> (usize, Range<usize>) {
        let last = (block + 1) * self.indexer.block - 1;
        let start = self.offset + last % PAGE_POSITIONS / self.indexer.block * self.key_bytes();
        (last / PAGE_POSITIONS, start..start + self.key_bytes())
    }

    /// How much of page number `index` is the keys of a sequence of `len` positions.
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

    /// Their part of a page.
    pub fn bytes(self) -> Range<usize> {
        self.offset..self.place(self.layers, 0).start
    }

    /// A copy of their part of a `page`, with zeros for all but its first `count` positions.
    pub fn of_first(self, count: usize, page: &[u8]) -> Vec<u8> {
        let mut copy = page[self.bytes()].to_vec();
        for layer in copy.chunks_mut(PAGE_POSITIONS * self.stride) {
            layer[count.min(PAGE_POSITIONS) * self.stride..].fill(0);
        }
        copy
    }

    /// The part that has one position's experts in one layer.
    pub fn place(self, layer: usize, position: usize) -> Range<usize> {
        let start =
            self.offset + (layer * PAGE_POSITIONS + position % PAGE_POSITIONS) * self.stride;
        start..start + self.stride
    }
}

/// The sizes of what the layers with a sliding window keep of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowShape {
    /// How many positions a token sees, its own included, in the layer that sees the most.
    pub span: usize,
    /// The size of a page, for all those layers.
    pub page: usize,
}

impl WindowShape {
    /// The pages that a sequence of `len` positions needs in order to go on.
    pub fn needed(self, len: usize) -> Range<usize> {
        (len + 1).saturating_sub(self.span) / PAGE_POSITIONS..len.div_ceil(PAGE_POSITIONS)
    }

    /// The pages that it keeps, so that it can be cut back as far as a recurrent state can.
    pub fn kept(self, len: usize) -> Range<usize> {
        self.needed(len.saturating_sub(StateShape::LAG)).start..self.needed(len).end
    }

    /// The most pages that those and the rows of a pass that checks draft tokens lie in.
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
