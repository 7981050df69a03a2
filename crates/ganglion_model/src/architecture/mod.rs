//! A model's architecture, as data that the engine's schedule interprets. No family has a forward pass of its own.
//!
//! ```text
//! x = embedding[token] * embedding_scale
//! for each layer:
//!     x += mixer(rms_norm(x)) * residual_scale
//!     x += ffn(rms_norm(x)) * residual_scale
//! logits = output · rms_norm(x) * logit_scale
//! ```
//!
//! Most differences between models need no field here. A norm, a bias or a gate is applied whenever the model
//! has weights for it, and each [`Part`](crate::Part) documents where it applies.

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
    /// The maximum context length that the model was trained for.
    pub context: usize,
    /// The epsilon of the RMS norms.
    pub norm_eps: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies what a mixer or a feed-forward network adds to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// The rotary embeddings that [`Attention::rope`] chooses from.
    pub ropes: Vec<Rope>,
    /// The layers, first to last, followed by any [multi-token prediction head](DraftHead::LastLayer).
    pub layers: Vec<LayerSpec>,
    /// Soft-caps the logits, as `cap * tanh(logit / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logit_cap: Option<f32>,
    /// The width of each per-layer embedding, if the model has them: see
    /// [`Part::LayerEmbedding`](crate::Part::LayerEmbedding).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_embedding: Option<usize>,
    /// The hyper-connection settings, if the model has several residual streams.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub streams: Option<Streams>,
    /// The n-gram embedding tables, in layer order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ngrams: Vec<NGrams>,
    /// The head that produces draft tokens for speculative decoding, if there is one.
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

    /// The number of layers, excluding any multi-token prediction head.
    pub fn depth(&self) -> usize {
        self.layers.len() - usize::from(self.head_layer().is_some())
    }

    /// The index of the layer that is the multi-token prediction head, if there is one.
    pub fn head_layer(&self) -> Option<usize> {
        let has_head = matches!(self.draft_head, Some(DraftHead::LastLayer { .. }));
        self.layers.len().checked_sub(1).filter(|_| has_head)
    }

    /// Whether this whole model is an assistant, which only drafts tokens for another model.
    pub fn is_assistant(&self) -> bool {
        matches!(self.draft_head, Some(DraftHead::Assistant { .. }))
    }

    /// For each layer of this assistant, the layer of `target` whose KV cache it reads, which is the last
    /// layer of the same kind. Returns `None` if the assistant was made for a different model.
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

    /// The total width of the residual streams. This is also the width of the final state that a drafting head reads.
    pub fn residual_width(&self) -> usize {
        self.hidden * self.streams.map_or(1, |streams| streams.count)
    }

    /// The n-gram table that is applied before `layer`, if any, with its index in [`ngrams`](Self::ngrams).
    pub fn ngrams_at(&self, layer: usize) -> Option<(usize, &NGrams)> {
        self.ngrams.iter().enumerate().find(|(_, it)| it.layer == layer)
    }

    /// Whether an accelerator can run the feed-forward networks: every layer must have a gated one, and no
    /// router may run before its mixer.
    pub fn suits_accelerators(&self) -> bool {
        let is_gated =
            |layer: &LayerSpec| !layer.ffn.is_absent() && layer.ffn.activation.is_gated();
        self.layers.iter().all(is_gated) && !self.routes_early()
    }

    /// Whether the routers [run before](Routing::before_mixer) the mixers.
    pub fn routes_early(&self) -> bool {
        self.layers.iter().any(|layer| layer.ffn.routing.is_some_and(|it| it.before_mixer))
    }
}

/// Layers that draft the token after next, for speculative decoding. Their inputs are a token's embedding `e`
/// and the final hidden state `h` that the token was sampled from. Their own final state is the `h` of the
/// next draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum DraftHead {
    /// A multi-token prediction (MTP) head, stored as the model's last layer. Its input is
    /// `HeadProjection · (rms_norm(e), rms_norm(h))`, for each stream.
    LastLayer {
        /// Whether `HeadProjection` is stored as two halves, one for `e` and one for `h`.
        is_split: bool,
    },
    /// A separate model that drafts for a target model, and attends to the target's KV cache. Its input is
    /// `HeadProjection · (e, h)`.
    Assistant {
        /// The target model's hidden size.
        width: usize,
    },
}

/// A rotary position embedding with `n` pairs. It rotates element `i` of a head with element `i + n`, and
/// leaves elements beyond the first `2n` unchanged.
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
    /// The attention, or the recurrent block that replaces it.
    pub mixer: Mixer,
    /// The feed-forward network.
    pub ffn: Ffn,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Implements `Debug` with stable output, because a saved conversation identifies its model by that text.
/// Fields after the semicolon are omitted at their defaults, so that adding a field does not change the
/// identity of models that do not use it.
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
