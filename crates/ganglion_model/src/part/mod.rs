//! The role of each weight, independent of its name in a model file.

mod slot;

use serde::{Deserialize, Serialize};
pub(crate) use slot::{Presence, Shape, Slot};

/// Declares [`Part`] from a table of each one's name, its [`Kind`], and what a message calls it.
macro_rules! parts {
    ($($(#[$doc:meta])+ $part:ident: $kind:ident $name:literal,)+) => {
        /// What a matrix or a vector is for. Shapes are rows × columns.
        ///
        /// One that is optional takes effect wherever a model has it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Part {
            $($(#[$doc])+ $part,)+
        }

        impl Part {
            /// Every part. Each is at the index that `as usize` gives it.
            pub const ALL: &[Self] = &[$(Self::$part),+];

            const fn kind(self) -> Kind {
                match self { $(Self::$part => Kind::$kind),+ }
            }

            const fn name(self) -> &'static str {
                match self { $(Self::$part => $name),+ }
            }
        }
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Matrix,
    /// A matrix that stays in `f32`, because it is small and sensitive to rounding.
    Exact,
    Vector,
    /// A vector that multiplies what a norm has scaled.
    Norm,
}

parts! {
    /// `vocab × hidden`. A model without it looks tokens up in [`Part::Output`].
    Embedding: Matrix "embedding table",
    /// `hidden` values.
    FinalNorm: Norm "final norm",
    /// `vocab × hidden`.
    Output: Matrix "output matrix",
    /// `hidden` values.
    MixerNorm: Norm "attention norm",
    /// `heads * head_dim × hidden`.
    Query: Matrix "query matrix",
    /// Optional: a value for each row of [`Part::Query`].
    QueryBias: Vector "query bias",
    /// `kv_heads * head_dim × hidden`.
    Key: Matrix "key matrix",
    /// Optional: a value for each row of [`Part::Key`].
    KeyBias: Vector "key bias",
    /// `kv_heads * head_dim × hidden`.
    Value: Matrix "value matrix",
    /// Optional: a value for each row of [`Part::Value`].
    ValueBias: Vector "value bias",
    /// `hidden ×` the mixer's [width](crate::Mixer::width).
    MixerOutput: Matrix "attention output matrix",
    /// Optional: `hidden` values.
    MixerOutputBias: Vector "attention output bias",
    /// `hidden` values.
    FfnNorm: Norm "feed-forward norm",
    /// `experts × hidden`, in `f32`.
    Router: Exact "router",
    /// `neurons × hidden`, for each expert.
    Gate: Matrix "gate matrix",
    /// `neurons × hidden`, for each expert.
    Up: Matrix "up matrix",
    /// For each expert, `neurons × hidden` if the activation is sparse, else `hidden × neurons`.
    Down: Matrix "down matrix",
    /// `rank × hidden`, for each expert.
    PredictorFirst: Matrix "first predictor matrix",
    /// Optional: `rank` values, for each expert.
    PredictorFirstBias: Vector "first predictor bias",
    /// `neurons × rank`, for each expert.
    PredictorSecond: Matrix "second predictor matrix",
    /// Optional: `neurons` values, for each expert.
    PredictorSecondBias: Vector "second predictor bias",

    /// Optional: `head_dim` values, a norm of each query head before it is rotated.
    QueryNorm: Norm "query norm",
    /// Optional: `head_dim` values, a norm of each key head before it is rotated.
    KeyNorm: Norm "key norm",
    /// Optional: an attention sink for each query head. It is an extra logit in the softmax, with no value vector.
    Sinks: Vector "attention sinks",
    /// The mixer's width `× hidden`. In attention it is optional, and its product's sigmoid
    /// multiplies the mixed values.
    MixerGate: Matrix "attention gate",
    /// A recurrent mixer's input projection: `channels × hidden`.
    MixerInput: Matrix "recurrent input matrix",
    /// `taps` values for each channel in turn, that of the oldest position first.
    Convolution: Vector "convolution",
    /// `value_heads × hidden`, in `f32`: see [`DeltaNet`](crate::DeltaNet).
    WriteInput: Exact "write strength matrix",
    /// `value_heads × hidden`, in `f32`.
    DecayInput: Exact "decay matrix",
    /// `value_heads` values.
    DecayBias: Vector "decay bias",
    /// `value_heads` negative values.
    DecayScale: Vector "decay scale",
    /// `value_dim` values.
    StateNorm: Norm "state norm",
    /// Optional: `hidden` values, a norm of what the mixer adds to the residual stream.
    PostMixerNorm: Norm "norm after attention",

    /// Optional: `hidden` values. The router then reads the residual stream through this norm,
    /// divided by the root of `hidden`.
    RouterNorm: Norm "router's norm",
    /// Optional: `experts` values, added to the router's product.
    RouterBias: Vector "router bias",
    /// Optional, with a sigmoid router: `experts` values that bias which experts are chosen, but not their weights.
    ChoiceBias: Vector "expert choice bias",
    /// Optional: `experts` values, which multiply the router's weights.
    ExpertScale: Vector "expert scales",
    /// Optional: `neurons` values for each expert in turn, as one vector.
    GateBias: Vector "gate bias",
    /// Optional: `neurons` values for each expert in turn, as one vector.
    UpBias: Vector "up bias",
    /// Optional: `hidden` values for each expert in turn, as one vector.
    DownBias: Vector "down bias",
    /// Optional: `hidden` values, a norm of the sum of the routed experts' outputs.
    PostExpertsNorm: Norm "norm after the experts",

    /// Optional: `hidden` values, the shared expert's own norm in place of [`Part::FfnNorm`].
    SharedNorm: Norm "shared expert's norm",
    /// `shared × hidden`.
    SharedGate: Matrix "shared expert's gate matrix",
    /// `shared × hidden`.
    SharedUp: Matrix "shared expert's up matrix",
    /// `hidden × shared`.
    SharedDown: Matrix "shared expert's down matrix",
    /// Optional: `hidden` values. The sigmoid of their product with the shared expert's input
    /// multiplies its output.
    SharedWeight: Vector "shared expert's router",
    /// Optional: `hidden` values, a norm of the shared expert's output.
    PostSharedNorm: Norm "norm after the shared expert",
    /// Optional: `hidden` values, a norm of what the feed-forward network adds to the residual stream.
    PostFfnNorm: Norm "norm after the feed-forward network",

    /// `vocab * layers × width`: a token's row for each layer in turn. With `x` as the residual
    /// stream, first as it starts and then as a layer leaves it:
    ///
    /// ```text
    /// e = (row * sqrt(width) + rms_norm(LayerProjection · x / sqrt(hidden))) / sqrt(2)
    /// x += rms_norm(EmbeddingOutput · (activation(EmbeddingGate · x) * e))
    /// ```
    LayerEmbedding: Matrix "table of per-layer embeddings",
    /// `layers * width × hidden`.
    LayerProjection: Matrix "projection to per-layer embeddings",
    /// `width` values.
    LayerProjectionNorm: Norm "norm of per-layer embeddings",
    /// `width × hidden`.
    EmbeddingGate: Matrix "per-layer embedding's gate",
    /// `hidden × width`.
    EmbeddingOutput: Matrix "per-layer embedding's output matrix",
    /// `hidden` values.
    PostEmbeddingNorm: Norm "norm after the per-layer embedding",
    /// Optional: one value, which multiplies the residual stream at the end of the layer.
    LayerScale: Vector "layer scale",

    /// `query_rank × hidden`: see [`Latent`](crate::Latent). [`Part::Query`] then has as many columns.
    QueryDown: Matrix "query compression matrix",
    /// `query_rank` values.
    QueryDownNorm: Norm "norm of the compressed query",
    /// `head_dim × hidden`.
    LatentDown: Matrix "latent compression matrix",
    /// `rank` values.
    LatentNorm: Norm "latent norm",
    /// `heads * rank × query_dim`.
    KeyUp: Matrix "key decompression matrix",
    /// `heads * value_dim × rank`.
    ValueUp: Matrix "value decompression matrix",
    /// [`Part::KeyUp`] and [`Part::ValueUp`] fused, as in a checkpoint. A pack never has this part. For each
    /// head, it has the transpose of that head's `KeyUp`, followed by its `ValueUp`.
    KeyValueUp: Matrix "key and value decompression matrix",

    /// `heads * head_dim × hidden`: see [`Indexer`](crate::Indexer).
    IndexQuery: Matrix "indexer's query matrix",
    /// `head_dim × hidden`.
    IndexKey: Matrix "indexer's key matrix",
    /// `head_dim` values.
    IndexQueryNorm: Norm "indexer's query norm",
    /// `head_dim` values.
    IndexKeyNorm: Norm "indexer's key norm",

    /// A delta network's [`Part::MixerInput`] and [`Part::MixerGate`] as one: for each key head, its
    /// query, its key, its value heads' values and their gates.
    GroupedInput: Matrix "grouped recurrent input matrix",
    /// A delta network's [`Part::WriteInput`] and [`Part::DecayInput`] fused: for each key head, the rows of
    /// both for its value heads.
    GroupedGates: Exact "matrix of write strengths and decays",
    /// Optional: a value for each channel.
    ConvolutionBias: Vector "convolution bias",
    /// A value for each head: see [`Mamba`](crate::Mamba).
    Skip: Vector "skip connection",

    /// The mixer's norm of the [`Streams`](crate::Streams): one value for each element of every stream.
    MixerStreamNorm: Norm "streams' norm for the mixer",
    /// `rank ×` the streams' width.
    MixerStreamDown: Matrix "streams' down matrix for the mixer",
    /// The streams' width `× rank`.
    MixerStreamUp: Matrix "streams' up matrix for the mixer",
    /// `count ×` the streams' width.
    MixerStreamWrite: Matrix "streams' write matrix for the mixer",
    /// Like [`Part::MixerStreamNorm`], for the feed-forward network.
    FfnStreamNorm: Norm "streams' norm for the feed-forward network",
    /// `rank ×` the streams' width.
    FfnStreamDown: Matrix "streams' down matrix for the feed-forward network",
    /// The streams' width `× rank`.
    FfnStreamUp: Matrix "streams' up matrix for the feed-forward network",
    /// `count ×` the streams' width.
    FfnStreamWrite: Matrix "streams' write matrix for the feed-forward network",
    /// Like [`Part::MixerStreamNorm`], for the output matrix. The last layer has one, and so does a drafting head.
    FinalStreamNorm: Norm "streams' norm for the output matrix",
    /// `rank ×` the streams' width.
    FinalStreamDown: Matrix "streams' down matrix for the output matrix",
    /// The streams' width `× rank`.
    FinalStreamUp: Matrix "streams' up matrix for the output matrix",

    /// `rows × width`: see [`NGrams`](crate::NGrams).
    NGramTable: Matrix "table of n-grams",
    /// The streams' width `× heads * width`.
    NGramKey: Matrix "n-grams' key matrix",
    /// `hidden × heads * width`.
    NGramValue: Matrix "n-grams' value matrix",
    /// One value for each element of every stream: the norm of the n-gram key.
    NGramKeyNorm: Norm "n-grams' key norm",
    /// One value for each element of every stream: the norm of the streams, which act as the query.
    NGramQueryNorm: Norm "n-grams' query norm",
    /// One value for each element of every stream: the norm before the convolution.
    NGramConvolutionNorm: Norm "norm before the n-grams' convolution",
    /// `taps` values for each element of every stream in turn.
    NGramConvolution: Vector "n-grams' convolution",

    /// `hidden` values: see [`DraftHead`](crate::DraftHead).
    HeadEmbeddingNorm: Norm "drafting head's embedding norm",
    /// One value for each element of the residual: the norm of the final state that a drafting head reads.
    HeadStateNorm: Norm "drafting head's state norm",
    /// `hidden ×` twice the width of an embedding.
    HeadProjection: Matrix "drafting head's input matrix",
    /// The left half of [`Part::HeadProjection`], if that matrix is split.
    HeadEmbeddingProjection: Matrix "drafting head's embedding matrix",
    /// The right half of [`Part::HeadProjection`], if that matrix is split.
    HeadStateProjection: Matrix "drafting head's state matrix",
    /// `hidden` values, in place of [`Part::FinalNorm`].
    HeadNorm: Norm "drafting head's final norm",
    /// In an assistant's last layer, `width × hidden`: from its final state to the next `h`.
    HeadOutput: Matrix "drafting head's output matrix",
}

impl Part {
    /// Whether it is a list of `f32` values, and not a matrix.
    pub fn is_vector(self) -> bool {
        matches!(self.kind(), Kind::Vector | Kind::Norm)
    }

    /// Whether it is the weights of a norm.
    pub(crate) fn is_norm(self) -> bool {
        self.kind() == Kind::Norm
    }

    /// Whether it is a vector with a run of values for each expert.
    pub const fn is_expert_bias(self) -> bool {
        matches!(self, Self::GateBias | Self::UpBias | Self::DownBias)
    }

    /// Whether it is small and so sensitive to rounding that every recipe gives it at least eight bits.
    pub(crate) const fn is_sensitive(self) -> bool {
        matches!(
            self,
            Self::IndexQuery | Self::IndexKey | Self::MixerStreamWrite | Self::FfnStreamWrite
        )
    }

    /// Whether a pack has it in `f32`, however it arrives.
    pub(crate) fn is_exact(self) -> bool {
        self.kind() != Kind::Matrix
    }

    /// Whether RoPE turns its outputs.
    pub(crate) const fn is_rotated(self) -> bool {
        matches!(self, Self::Query | Self::QueryBias | Self::Key | Self::KeyBias)
    }

    pub(crate) const fn home(self) -> Home {
        match self {
            Self::Embedding | Self::FinalNorm | Self::Output => Home::Model,
            Self::LayerEmbedding | Self::LayerProjection | Self::LayerProjectionNorm => Home::Model,
            Self::Gate | Self::Up | Self::Down => Home::Clusters,
            Self::NGramTable => Home::NGramTables,
            Self::KeyValueUp => Home::Checkpoint,
            Self::PredictorFirst | Self::PredictorFirstBias => Home::Predictors,
            Self::PredictorSecond | Self::PredictorSecondBias => Home::Predictors,
            _ => Home::Layer,
        }
    }

    pub(crate) fn is_in_layer(self) -> bool {
        self.home() != Home::Model
    }

    /// Whether a file may give it a name without a layer's number. It is then for the first layer with
    /// a place for it.
    pub(crate) fn may_be_unnumbered(self) -> bool {
        use Part::*;

        !self.is_in_layer()
            || matches!(self, FinalStreamNorm | FinalStreamDown | FinalStreamUp)
            || matches!(self, NGramTable | HeadProjection | HeadOutput)
    }

    /// Those that [`LayerLayout::weights`](crate::LayerLayout::weights) may have.
    pub(crate) fn fixed_in_layer() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|part| part.home() == Home::Layer)
    }

    pub(crate) const fn of(self, layer: usize) -> Slot {
        Slot { part: self, layer }
    }
}

/// Where a [`Layout`](crate::Layout) keeps a part.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Home {
    /// Outside the layers.
    Model,
    Layer,
    Clusters,
    Predictors,
    NGramTables,
    /// Nowhere: it is converted to other parts.
    Checkpoint,
}
