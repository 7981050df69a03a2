//! The size of a step's activations.

use ganglion_flash::page_size;
use ganglion_kernels::{Attention, DeltaHead, InputBlock, InputGroup, RowSum};
use ganglion_model::{LayerLayout, LayerSpec, Manifest, Part};

use crate::StateShape;

/// The most tokens that are drafted for one pass.
pub const MAX_DRAFT: usize = 15;

/// The most rows that a thread takes through a cluster at a time.
pub const TILE_ROWS: usize = 48;

/// How many neurons a thread scores at a time: a multiple of a mask's word, and of a panel.
pub const PREDICTOR_STRIP: usize = 512;

/// How much a step holds at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// The number of tokens.
    pub rows: usize,
    /// The number of those that get logits.
    pub outputs: usize,
}

impl Shape {
    /// Whether `other` fits in this.
    pub fn holds(self, other: Self) -> bool {
        other.rows <= self.rows && other.outputs <= self.outputs
    }

    /// The smallest shape that holds both.
    pub fn union(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), outputs: self.outputs.max(other.outputs) }
    }
}

/// The widest that each kind of row gets, in any layer of any model that shares the scratch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Widths {
    /// The residual stream.
    pub hidden: usize,
    /// All the query heads, or what another mixer gives.
    pub queries: usize,
    /// All the key heads, or all the value heads.
    pub keys: usize,
    /// The gates on what a mixer gives, if it has those.
    pub gates: usize,
    /// What a recurrent mixer is given, if there is one.
    pub channels: usize,
    /// The neurons of a shared expert, or a layer's own embedding, if there is either.
    pub beside: usize,
    /// A token's embeddings for all the layers, if it has those.
    pub embeddings: usize,
    /// The sines and cosines of all rotary embeddings.
    pub rotations: usize,
    /// A router's scores.
    pub experts: usize,
    /// A cluster's neurons.
    pub neurons: usize,
    /// The logits.
    pub vocab: usize,
    /// A bundle's rows, or zero if there are no bundles.
    pub bundle: usize,
    /// What the predictors of a row's experts give from their first matrices, in whole blocks.
    pub ranks: usize,
    /// The words of a row's masks, one for each of its experts.
    pub masks: usize,
    /// The neurons of all of a layer's experts, if they are bundles.
    pub listed: usize,
    /// Whether rows are copied for an accelerator.
    pub accelerated: bool,
}

impl Widths {
    /// How many separately mapped buffers the scratch may be, each rounded up to a page.
    const BUFFERS: usize = 24;

    pub(crate) fn of(Manifest { architecture, layout, .. }: &Manifest) -> Self {
        let embedding = architecture.layer_embedding.unwrap_or(0);
        let layer = |(layer, layout): (&LayerSpec, &LayerLayout)| {
            let rows = |part| layout.weights.get(&part).map_or(0, |tensor| tensor.rows);
            let (ffn, experts) = (layer.ffn, layer.ffn.experts());
            let state = StateShape::of(layer.mixer, architecture.hidden);
            let widths = Self {
                queries: layer.mixer.width(architecture.hidden),
                keys: rows(Part::Key),
                gates: layer.mixer.attention().map_or(0, |_| rows(Part::MixerGate)),
                channels: state.map_or(0, |shape| shape.projected),
                beside: embedding.max(rows(Part::SharedGate)),
                experts,
                ..Self::default()
            };
            let active = ffn.active();
            let rank = ffn.predictor.map_or(0, |it| it.rank.next_multiple_of(InputBlock::LEN));
            let sparse = Self {
                bundle: architecture.hidden,
                ranks: active * rank,
                masks: active * ffn.neurons.div_ceil(64),
                listed: experts * ffn.neurons,
                ..widths
            };
            if ffn.activation.is_sparse() { sparse } else { widths }
        };
        Self {
            hidden: architecture.hidden,
            vocab: architecture.vocab,
            embeddings: embedding * architecture.layers.len(),
            rotations: architecture.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum(),
            neurons: layout.clusters().map(|cluster| cluster.neurons).max().unwrap_or(0),
            ..architecture
                .layers
                .iter()
                .zip(&layout.layers)
                .map(layer)
                .fold(Self::default(), Self::max)
        }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            hidden: self.hidden.max(other.hidden),
            queries: self.queries.max(other.queries),
            keys: self.keys.max(other.keys),
            gates: self.gates.max(other.gates),
            channels: self.channels.max(other.channels),
            beside: self.beside.max(other.beside),
            embeddings: self.embeddings.max(other.embeddings),
            rotations: self.rotations.max(other.rotations),
            experts: self.experts.max(other.experts),
            neurons: self.neurons.max(other.neurons),
            vocab: self.vocab.max(other.vocab),
            bundle: self.bundle.max(other.bundle),
            ranks: self.ranks.max(other.ranks),
            masks: self.masks.max(other.masks),
            listed: self.listed.max(other.listed),
            accelerated: self.accelerated || other.accelerated,
        }
    }

    /// The size of the activations of a step.
    pub fn step_bytes(&self, shape: Shape) -> usize {
        // The residual, its norm, the mixer's output, and the clusters' sums in 64 bits; queries
        // and what they mix; keys and values; scores, and three numbers for each choice.
        let floats =
            5 * self.hidden + 2 * self.queries + 2 * self.keys + self.rotations + 4 * self.experts;
        let blocks = InputBlock::count(self.hidden) + InputBlock::count(self.queries);
        let row = (floats + self.gates + self.channels) * size_of::<f32>()
            + blocks * size_of::<InputBlock>();
        shape.rows.next_multiple_of(MAX_DRAFT + 1)
            * (row + self.beside_row_bytes() + self.sparse_row_bytes())
            + if self.bundle > 0 { 4 * page_size() + self.list_bytes() } else { 0 }
            + if self.accelerated { self.shipment_bytes(shape.rows) } else { 0 }
            + shape.outputs * self.vocab * size_of::<f32>()
            + (Self::BUFFERS + shape.rows / (MAX_DRAFT + 1)) * page_size()
    }

    /// What a row takes in the networks beside the clusters: an input, gates, ups and an output.
    fn beside_row_bytes(&self) -> usize {
        let floats = 2 * (self.hidden + self.beside) + self.embeddings;
        let blocks = InputBlock::count(self.hidden) + InputBlock::count(self.beside);
        if self.beside > 0 {
            floats * size_of::<f32>() + blocks * size_of::<InputBlock>()
        } else {
            0
        }
    }

    /// What a row takes besides, in a model of bundles: its input twice more, the predictor's hidden
    /// values, and the masks of what was predicted and what fired.
    fn sparse_row_bytes(&self) -> usize {
        InputGroup::count(self.bundle) * size_of::<InputGroup>()
            + InputBlock::count(self.bundle + self.ranks) * size_of::<InputBlock>()
            + self.ranks * size_of::<f32>()
            + 2 * self.masks * size_of::<u64>()
    }

    /// An accelerator's own copy of the rows' inputs, routes and masks, and its outputs.
    fn shipment_bytes(&self, rows: usize) -> usize {
        let row = (2 * self.hidden + 2 * self.experts + 1) * size_of::<f32>()
            + self.masks * size_of::<u64>();
        rows * row + 6 * page_size()
    }

    /// The two queues' lists of neurons, at three numbers each, and a bit for each that is wanted.
    fn list_bytes(&self) -> usize {
        self.listed * (2 * 3 * size_of::<u32>() + 1)
    }

    /// The size of one thread's scratch.
    pub(crate) fn workspace_bytes(&self) -> usize {
        let (floats, blocks) = self.workspace();
        floats * size_of::<f32>() + blocks * size_of::<InputBlock>() + RowSum::bytes(self.bundle)
    }

    /// The most that a reply's sampler holds: a copy of the logits, and a list of candidates.
    pub(crate) fn sampler_bytes(&self) -> usize {
        3 * self.vocab * size_of::<f32>()
    }

    /// The number of floats, and of input blocks, that one thread works in.
    pub fn workspace(&self) -> (usize, usize) {
        let cluster = TILE_ROWS * (2 * self.neurons + self.hidden);
        let scores = if self.ranks > 0 { TILE_ROWS * PREDICTOR_STRIP } else { 0 };
        let mixer = Attention::SCRATCH.max(DeltaHead::SCRATCH);
        (cluster.max(scores).max(mixer), TILE_ROWS * InputBlock::count(self.neurons))
    }
}
