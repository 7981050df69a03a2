//! An architecture is a description that the schedule runs, not a forward pass of its own.
//!
//! ```text
//! x = embedding[token] * embedding_scale
//! for each layer:
//!     x += mixer(rms_norm(x)) * residual_scale
//!     x += ffn(rms_norm(x)) * residual_scale
//! logits = output · rms_norm(x) * logit_scale
//! ```

use serde::{Deserialize, Serialize};

/// The shapes and constants of a decoder-only transformer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
}

/// A rotary position embedding, which turns element `i` of a head against element `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rope {
    /// Radians per position for each of the `head_dim / 2` pairs, with any scaling applied.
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

/// How a token sees those before it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixer {
    /// Causal attention over a KV cache.
    Attention(Attention),
}

/// Grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Attention {
    /// The number of query heads, a multiple of `kv_heads`.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of a head: even, and at most 256.
    pub head_dim: usize,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// An index into [`Architecture::ropes`].
    pub rope: usize,
    /// How many of the latest positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
}

/// A gated feed-forward network, `down · (activation(gate · x) * (up · x))`, or a mixture of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Ffn {
    /// The number of neurons in each expert.
    pub neurons: usize,
    /// What the gate passes through.
    pub activation: Activation,
    /// How experts are chosen. A dense layer has none, and counts as one expert.
    pub routing: Option<Routing>,
}

impl Ffn {
    /// The number of experts, which is 1 in a dense layer.
    pub fn experts(&self) -> usize {
        self.routing.map_or(1, |routing| routing.experts)
    }
}

/// What a neuron's gate passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
}

/// A router, which weights the highest-scoring experts by the softmax of their scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Routing {
    /// The number of experts.
    pub experts: usize,
    /// How many of them a token passes through.
    pub active: usize,
    /// Whether the softmax is over the chosen experts, so that their weights sum to 1, or over all.
    pub normalize: bool,
}
