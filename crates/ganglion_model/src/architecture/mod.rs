//! An architecture is a description that the schedule runs, not a forward pass of its own.
//!
//! ```text
//! x = embedding[token] * embedding_scale
//! for each layer:
//!     x += mixer(rms_norm(x)) * residual_scale
//!     x += ffn(rms_norm(x)) * residual_scale
//! logits = output · rms_norm(x) * logit_scale
//! ```
//!
//! Most of what varies between models needs no field here. A norm, a bias or a gate is applied
//! wherever the model has its weights, and each [`Part`](crate::Part) says where that is.

mod ffn;
mod mixer;
mod residual;

pub use ffn::*;
pub use mixer::*;
pub use residual::*;
use serde::{Deserialize, Serialize};

/// The shapes and constants of a decoder-only transformer.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Architecture {
    /// The family, as `transformers` spells its `model_type`. It is a label: nothing branches on it.
    pub name: String,
    /// The number of logits, which may be padded past the tokenizer's last id.
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// What every RMS norm adds to the mean square.
    pub norm_eps: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies what a mixer or a feed-forward network adds to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// The rotary embeddings that [`Attention::rope`] chooses from.
    pub ropes: Vec<Rope>,
    /// The layers, first to last, and then any [head](DraftHead::LastLayer).
    pub layers: Vec<LayerSpec>,
    /// Bounds the logits softly, as `cap * tanh(logit / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logit_cap: Option<f32>,
    /// The width of the embedding that a token has for each layer, if it has them: see
    /// [`Part::LayerEmbedding`](crate::Part::LayerEmbedding).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_embedding: Option<usize>,
    /// Its residual's streams, if it has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub streams: Option<Streams>,
    /// Its tables of n-grams, in the order of their layers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ngrams: Vec<NGrams>,
    /// The part of it that drafts tokens from a model's final state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft_head: Option<DraftHead>,
}

stable_debug!(Architecture {
    name, vocab, hidden, context, norm_eps, embedding_scale, residual_scale, logit_scale, ropes, layers;
    logit_cap, layer_embedding, streams, ngrams, draft_head
});

impl Architecture {
    /// Whether every layer's activation is [sparse](Activation::is_sparse).
    pub fn is_sparse(&self) -> bool {
        self.layers.iter().all(|layer| layer.ffn.activation.is_sparse())
    }

    /// Whether any layer has experts.
    pub fn is_mixture(&self) -> bool {
        self.layers.iter().any(|layer| layer.ffn.routing.is_some())
    }

    /// The number of layers that a token's logits come from: all but a head.
    pub fn depth(&self) -> usize {
        self.layers.len() - usize::from(self.head_layer().is_some())
    }

    /// The layer that is its multi-token-prediction head, if it has one.
    pub fn head_layer(&self) -> Option<usize> {
        let has_head = matches!(self.draft_head, Some(DraftHead::LastLayer { .. }));
        self.layers.len().checked_sub(1).filter(|_| has_head)
    }

    /// Whether all of it is a head for another model.
    pub fn is_assistant(&self) -> bool {
        matches!(self.draft_head, Some(DraftHead::Assistant { .. }))
    }

    /// For each layer of this assistant, the layer of a `target` whose cache it reads: the last one
    /// of its kind. `None` if it was made for another model.
    pub fn layers_read_of(&self, target: &Self) -> Option<Vec<usize>> {
        let source = |layer: &LayerSpec| {
            let own = layer.mixer.attention()?;
            let fits = |it: &Attention| own.can_share(it) && own.rope == it.rope;
            target.layers.iter().rposition(|it| it.mixer.attention().is_some_and(fits))
        };
        let is_suited = self.draft_head == Some(DraftHead::Assistant { width: target.hidden })
            && target.streams.is_none();
        self.layers.iter().map(source).collect::<Option<_>>().filter(|_| is_suited)
    }

    /// The width of all the residual's streams, which is that of the final state that a head reads.
    pub fn residual_width(&self) -> usize {
        self.hidden * self.streams.map_or(1, |streams| streams.count)
    }

    /// The table of n-grams that comes before a `layer`, with its number.
    pub fn ngrams_at(&self, layer: usize) -> Option<(usize, &NGrams)> {
        self.ngrams.iter().enumerate().find(|(_, it)| it.layer == layer)
    }

    /// Whether every layer has gated neurons, whose input is there once they have been chosen.
    pub fn suits_accelerators(&self) -> bool {
        let is_gated =
            |layer: &LayerSpec| !layer.ffn.is_absent() && layer.ffn.activation.is_gated();
        self.layers.iter().all(is_gated) && !self.routes_early()
    }

    /// Whether its routers [come before](Routing::before_mixer) its mixers.
    pub fn routes_early(&self) -> bool {
        self.layers.iter().any(|layer| layer.ffn.routing.is_some_and(|it| it.before_mixer))
    }
}

/// Layers that draft the token after next. They start from a token's embedding `e`, and from the
/// final state `h` that the token was sampled from. Their own final state stands in for the next `h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum DraftHead {
    /// The model's last layer, which predicts further tokens for the others. Its input is
    /// `HeadProjection · (rms_norm(e), rms_norm(h))`, for each stream.
    LastLayer {
        /// Whether that matrix is stored as its two halves.
        is_split: bool,
    },
    /// The whole model, which drafts for another and attends to that one's KV cache. Its input is
    /// `HeadProjection · (e, h)`.
    Assistant {
        /// The other's hidden size.
        width: usize,
    },
}

/// A rotary position embedding of `n` pairs. It turns element `i` of a head against element `i + n`,
/// and leaves any past the first `2n` as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rope {
    /// Radians per position for each pair, with any scaling applied.
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and the cosine: YaRN's attention factor, and otherwise 1.
    pub magnitude: f32,
}

/// One layer: tokens exchange information in the mixer, then each passes through the FFN alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LayerSpec {
    /// How a token sees those before it.
    pub mixer: Mixer,
    /// The feed-forward network.
    pub ffn: Ffn,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Implements `Debug`, by whose text a saved conversation names its model. The fields after the
/// semicolon are left out at their defaults, so that a new field does not rename the models that
/// have no use for it.
macro_rules! stable_debug {
    ($name:ident { $($always:ident),+; $($unusual:ident),+ }) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let Self { $($always,)+ $($unusual,)+ } = self;
                let mut fields = f.debug_struct(stringify!($name));
                $(fields.field(stringify!($always), $always);)+
                $(if !is_default($unusual) {
                    fields.field(stringify!($unusual), $unusual);
                })+
                fields.finish()
            }
        }
    };
}
use stable_debug;
