//! The shapes of a step's activations, from which the runtime declares its buffers.

use ganglion_kernels::{InputBlock, PAGE_POSITIONS};
use ganglion_model::{
    Attention, Cluster, DraftHead, LayerLayout, LayerSpec, Manifest, Mixer, NGrams, Part,
};

use crate::StateShape;

/// The maximum number of draft tokens in one pass of speculative decoding.
pub const MAX_DRAFT: usize = 15;

/// The size of one step's batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// The number of tokens.
    pub rows: usize,
    /// The number of tokens that get logits.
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

/// The maximum width of each kind of activation row, over all layers of all models that share the scratch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Widths {
    /// The residual stream.
    pub hidden: usize,
    /// All the query heads, or the output of a recurrent mixer's state.
    pub queries: usize,
    /// A mixer's output, or an intermediate of the mixer that is a matrix's input.
    pub mixed: usize,
    /// The input of one head's own matrices, in latent attention.
    pub latent: usize,
    /// The pages that an indexer selects for a row, and their count.
    pub selected: usize,
    /// All the residual's streams, if it has several.
    pub streams: usize,
    /// The rank of the projection that mixes those streams, or their number if that is larger.
    pub stream_rank: usize,
    /// The embedding that an MTP (multi-token prediction) head reads, if there is one.
    pub head: usize,
    /// All the key heads, or all the value heads.
    pub keys: usize,
    /// The gates on a mixer's output, if it has them.
    pub gates: usize,
    /// The input of a recurrent mixer or an indexer, or the intermediate of latent attention.
    pub channels: usize,
    /// The neurons of a shared expert, or a per-layer embedding, if there is either.
    pub shared: usize,
    /// A token's embeddings for all the layers, if it has those.
    pub embeddings: usize,
    /// The sines and cosines of all rotary embeddings.
    pub rotations: usize,
    /// A router's scores.
    pub experts: usize,
    /// The experts that a row chooses.
    pub active: usize,
    /// A cluster's neurons.
    pub neurons: usize,
    /// The neurons of all of a row's experts, where those are split by matrix and their down
    /// matrices take floats.
    pub split_floats: usize,
    /// Like `split_floats`, for down matrices that take quantized inputs.
    pub split_rounded: usize,
    /// The floats that a thread needs to repack rows that were just read from a GGUF file.
    pub landing: usize,
    /// The logits.
    pub vocab: usize,
    /// A bundle's rows, or zero if there are no bundles.
    pub bundle: usize,
    /// The hidden activations of the predictors of a row's experts, padded to whole blocks.
    pub ranks: usize,
    /// The 64-bit words in a row's neuron masks. There is one mask for each of its experts.
    pub masks: usize,
    /// The neurons of all of a layer's experts, if they are bundles.
    pub listed: usize,
    /// Whether rows are copied for an NPU.
    pub accelerated: bool,
}

impl Widths {
    pub(crate) fn of(Manifest { architecture, layout, .. }: &Manifest) -> Self {
        let embedding = architecture.layer_embedding.unwrap_or(0);
        let layer = |(layer, layout): (&LayerSpec, &LayerLayout)| {
            let rows = |part| layout.weights.get(&part).map_or(0, |tensor| tensor.rows);
            let (ffn, experts) = (layer.ffn, layer.ffn.experts());
            let split = |is_rounded| {
                let Some(first) = layout.clusters.first() else { return 0 };
                let is_split = first.layout.split_width().is_some();
                let is_wanted = is_split && first.down.format.is_quantized() == is_rounded;
                if is_wanted { ffn.active() * ffn.neurons } else { 0 }
            };
            let widths = Self {
                split_floats: split(false),
                split_rounded: split(true),
                keys: rows(Part::Key).max(rows(Part::LatentDown)),
                gates: layer.mixer.attention().map_or(0, |_| rows(Part::MixerGate)),
                active: ffn.active(),
                shared: embedding.max(rows(Part::SharedUp)),
                experts,
                ..Self::of_mixer(layer.mixer, architecture.hidden)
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
        let width = |cluster: &Cluster| cluster.layout.split_width().unwrap_or(cluster.neurons);
        let ngrams = architecture.ngrams.iter().map(NGrams::embedding).max().unwrap_or(0);
        Self {
            hidden: architecture.hidden,
            streams: architecture.streams.map_or(0, |_| architecture.residual_width()),
            stream_rank: architecture.streams.map_or(0, |it| it.rank.max(it.count)),
            head: match architecture.draft_head {
                None => 0,
                Some(DraftHead::Assistant { width }) => width,
                Some(DraftHead::LastLayer { .. }) => architecture.hidden,
            },
            vocab: architecture.vocab,
            embeddings: embedding * architecture.layers.len(),
            rotations: architecture.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum(),
            neurons: layout.clusters().map(width).max().unwrap_or(0),
            landing: layout.in_place.as_ref().map_or(0, |map| map.scratch_floats()),
            ..architecture
                .layers
                .iter()
                .zip(&layout.layers)
                .map(layer)
                .fold(Self { mixed: ngrams, ..Self::default() }, Self::max)
        }
    }

    fn of_mixer(mixer: Mixer, hidden: usize) -> Self {
        let (width, state) = (mixer.width(hidden), StateShape::of(mixer, hidden));
        let channels = state.map_or(0, |shape| shape.projected);
        let plain = Self { queries: width, mixed: width, channels, ..Self::default() };
        let Some(attention @ &Attention { heads, head_dim, .. }) = mixer.attention() else {
            return plain;
        };
        match (attention.latent(), attention.indexer) {
            (Some(it), _) => Self {
                queries: heads * head_dim,
                mixed: width.max(it.query_rank.unwrap_or(0)),
                channels: heads * it.rank.max(it.query_dim + head_dim - it.rank),
                latent: it.rank.max(it.query_dim),
                ..plain
            },
            (_, Some(it)) => {
                // A block, or the positions after the last, may lie in two pages.
                let pages = if PAGE_POSITIONS.is_multiple_of(it.block) { 1 } else { 2 };
                Self {
                    mixed: width.max(it.head_dim),
                    selected: 1 + pages * (it.budget + 1),
                    ..plain
                }
            }
            _ => plain,
        }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            hidden: self.hidden.max(other.hidden),
            queries: self.queries.max(other.queries),
            keys: self.keys.max(other.keys),
            mixed: self.mixed.max(other.mixed),
            latent: self.latent.max(other.latent),
            selected: self.selected.max(other.selected),
            streams: self.streams.max(other.streams),
            stream_rank: self.stream_rank.max(other.stream_rank),
            head: self.head.max(other.head),
            gates: self.gates.max(other.gates),
            channels: self.channels.max(other.channels),
            shared: self.shared.max(other.shared),
            active: self.active.max(other.active),
            embeddings: self.embeddings.max(other.embeddings),
            rotations: self.rotations.max(other.rotations),
            experts: self.experts.max(other.experts),
            neurons: self.neurons.max(other.neurons),
            split_floats: self.split_floats.max(other.split_floats),
            split_rounded: self.split_rounded.max(other.split_rounded),
            landing: self.landing.max(other.landing),
            vocab: self.vocab.max(other.vocab),
            bundle: self.bundle.max(other.bundle),
            ranks: self.ranks.max(other.ranks),
            masks: self.masks.max(other.masks),
            listed: self.listed.max(other.listed),
            accelerated: self.accelerated || other.accelerated,
        }
    }
}
