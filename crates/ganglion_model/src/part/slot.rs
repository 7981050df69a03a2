//! Which parts an architecture calls for in a layer, and their shapes.

use std::fmt;

use super::Part;
use crate::{Architecture, KvSource, Mixer, Scoring};

/// A part in a layer. Those outside the layers count as layer 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub part: Part,
    pub layer: usize,
}

/// A stack of matrices. A vector is one matrix of one column.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Shape {
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Never,
    Optional,
    Always,
}

impl Slot {
    pub fn presence(self, model: &Architecture) -> Presence {
        self.place(model).map_or(Presence::Never, |(presence, _)| presence)
    }

    /// Its shape as model files have it, or zeros if the model has no place for it.
    pub fn listed_shape(self, model: &Architecture) -> Shape {
        self.place(model).map(|(_, shape)| shape).unwrap_or_default()
    }

    /// Its shape in a pack: the same values in the same order, but some in rows of another length.
    pub fn shape(self, model: &Architecture) -> Shape {
        let Shape { experts, rows, cols } = self.listed_shape(model);
        let width = match self.part {
            Part::LayerEmbedding => model.layer_embedding.unwrap_or(1),
            part if part.is_vector() => 1,
            _ => return Shape { experts, rows, cols },
        };
        Shape { experts, rows: rows * cols / width, cols: width }
    }

    fn place(self, model: &Architecture) -> Option<(Presence, Shape)> {
        use Part::*;

        let layer = model.layers.get(self.layer)?;
        let (hidden, ffn, width) = (model.hidden, layer.ffn, layer.mixer.width(model.hidden));
        let always = |rows, cols| (Presence::Always, Shape { experts: 1, rows, cols });
        let optional = |rows, cols| (Presence::Optional, Shape { experts: 1, rows, cols });
        let each = |(presence, shape)| (presence, Shape { experts: ffn.experts(), ..shape });

        let attention = layer.mixer.attention();
        let keyed = attention.filter(|it| it.cached_heads() > 0);
        let keys = keyed.map(|it| it.kv_heads * it.head_dim);
        let values = keys.filter(|_| attention.is_some_and(|it| it.kv == KvSource::Own));
        let routed = ffn.routing.map(|routing| routing.experts);
        let biased = routed.filter(|_| !ffn.activation.is_sparse());
        // The family of a model that lacks its predictors says so, once it has seen the tensors.
        let rank = ffn.predictor.map_or(0, |predictor| predictor.rank);
        let all_layers = model.layer_embedding.map(|width| width * model.layers.len());

        Some(match (self.part, layer.mixer) {
            (Embedding, _) => optional(model.vocab, hidden),
            (Output, _) => always(model.vocab, hidden),
            (FinalNorm | MixerNorm | FfnNorm, _) => always(hidden, 1),
            (PostMixerNorm | PostFfnNorm, _) => optional(hidden, 1),
            (MixerOutput, _) => always(hidden, width),
            (LayerScale, _) => optional(1, 1),

            (Query, Mixer::Attention(_)) => always(width, hidden),
            (QueryBias, Mixer::Attention(_)) => optional(width, 1),
            (QueryNorm, Mixer::Attention(it)) => optional(it.head_dim, 1),
            (Key, _) => always(keys?, hidden),
            (KeyBias, _) => optional(keys?, 1),
            (KeyNorm, _) => optional(keyed?.head_dim, 1),
            (Value, _) => always(values?, hidden),
            (ValueBias, _) => optional(values?, 1),
            (Sinks, Mixer::Attention(it)) => optional(it.heads, 1),
            (MixerGate, Mixer::Attention(_)) => optional(width, hidden),
            (MixerOutputBias, Mixer::Attention(_)) => optional(hidden, 1),

            (MixerInput, Mixer::DeltaNet(net)) => always(net.channels(), hidden),
            (Convolution, Mixer::DeltaNet(net)) => always(net.channels(), net.taps),
            (MixerGate, Mixer::DeltaNet(_)) => always(width, hidden),
            (WriteInput | DecayInput, Mixer::DeltaNet(net)) => always(net.value_heads, hidden),
            (DecayBias | DecayScale, Mixer::DeltaNet(net)) => always(net.value_heads, 1),
            (StateNorm, Mixer::DeltaNet(net)) => always(net.value_dim, 1),
            (MixerInput, Mixer::Convolution(_)) => always(3 * hidden, hidden),
            (Convolution, Mixer::Convolution(it)) => always(hidden, it.taps),

            (Router, _) => always(routed?, hidden),
            (RouterNorm | PostExpertsNorm, _) => routed.map(|_| optional(hidden, 1))?,
            (RouterBias | ExpertScale, _) => optional(routed?, 1),
            (ChoiceBias, _) if ffn.routing?.scoring == Scoring::Sigmoid => optional(routed?, 1),
            (Gate | Up, _) => each(always(ffn.neurons, hidden)),
            (Down, _) => each(always(hidden, ffn.neurons)),
            (GateBias | UpBias, _) => optional(biased?, ffn.neurons),
            (DownBias, _) => optional(biased?, hidden),
            (PredictorFirst, _) => each(optional(rank, hidden)),
            (PredictorFirstBias, _) => each(optional(rank, 1)),
            (PredictorSecond, _) => each(optional(ffn.neurons, rank)),
            (PredictorSecondBias, _) => each(optional(ffn.neurons, 1)),

            (SharedGate | SharedUp, _) => always(ffn.shared?, hidden),
            (SharedDown, _) => always(hidden, ffn.shared?),
            (SharedNorm | SharedWeight | PostSharedNorm, _) => {
                ffn.shared.map(|_| optional(hidden, 1))?
            }

            (LayerEmbedding, _) => always(model.vocab, all_layers?),
            (LayerProjection, _) => always(all_layers?, hidden),
            (LayerProjectionNorm, _) => always(model.layer_embedding?, 1),
            (EmbeddingGate, _) => always(model.layer_embedding?, hidden),
            (EmbeddingOutput, _) => always(hidden, model.layer_embedding?),
            (PostEmbeddingNorm, _) => model.layer_embedding.map(|_| always(hidden, 1))?,
            _ => return None,
        })
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {}", self.part.name())?;
        if self.part.is_in_layer() { write!(f, " of layer {}", self.layer) } else { Ok(()) }
    }
}
