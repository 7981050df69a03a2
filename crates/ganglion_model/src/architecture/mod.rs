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

pub use ffn::*;
pub use mixer::*;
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
    /// The layers, first to last.
    pub layers: Vec<LayerSpec>,
    /// Bounds the logits softly, as `cap * tanh(logit / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logit_cap: Option<f32>,
    /// The width of the embedding that a token has for each layer, if it has them: see
    /// [`Part::LayerEmbedding`](crate::Part::LayerEmbedding).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_embedding: Option<usize>,
}

stable_debug!(Architecture {
    name, vocab, hidden, context, norm_eps, embedding_scale, residual_scale, logit_scale, ropes, layers;
    logit_cap, layer_embedding
});

impl Architecture {
    /// Whether every layer's activation is [sparse](Activation::is_sparse).
    pub fn is_sparse(&self) -> bool {
        self.layers.iter().all(|layer| layer.ffn.activation.is_sparse())
    }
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
