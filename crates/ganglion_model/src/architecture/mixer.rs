//! How a token sees those before it: through a cache that grows, or a state that does not.

use serde::{Deserialize, Serialize};

use super::{is_default, stable_debug};

/// How a token sees those before it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mixer {
    /// Causal attention over a KV cache.
    Attention(Attention),
    /// A matrix for each head, which every token decays, corrects and reads.
    DeltaNet(DeltaNet),
    /// A gated convolution over the last few tokens.
    Convolution(Convolution),
}

impl Mixer {
    /// Its attention, unless it is recurrent.
    pub const fn attention(&self) -> Option<&Attention> {
        match self {
            Self::Attention(attention) => Some(attention),
            Self::DeltaNet(_) | Self::Convolution(_) => None,
        }
    }

    /// How many values it hands to [`Part::MixerOutput`](crate::Part::MixerOutput).
    pub const fn width(&self, hidden: usize) -> usize {
        match self {
            Self::Attention(attention) => attention.heads * attention.head_dim,
            Self::DeltaNet(net) => net.value_heads * net.value_dim,
            Self::Convolution(_) => hidden,
        }
    }
}

/// Grouped-query attention.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Attention {
    /// The number of query heads, a multiple of `kv_heads`.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of a head, at most 512.
    pub head_dim: usize,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// An index into [`Architecture::ropes`](crate::Architecture::ropes).
    pub rope: usize,
    /// How many of the latest positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    /// Where its keys and values come from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kv: KvSource,
    /// Whether each head's value is scaled to a root mean square of one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub normalize_values: bool,
}

stable_debug!(Attention { heads, kv_heads, head_dim, scale, rope, window; kv, normalize_values });

impl Attention {
    /// How many heads it adds to the KV cache.
    pub const fn cached_heads(&self) -> usize {
        if matches!(self.kv, KvSource::Layer(_)) { 0 } else { self.kv_heads }
    }
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KvSource {
    /// A matrix for each.
    #[default]
    Own,
    /// The key matrix. A value is the key before its norm and its rotation.
    Key,
    /// The cache of this earlier layer, whose KV heads have the same shape.
    Layer(usize),
}

/// A gated delta network. With `x` as the layer's normed input, and a state `S` for each value head:
///
/// ```text
/// q, k, v = silu(convolve(MixerInput · x))        q and k scaled to length 1
/// S *= exp(DecayScale * softplus(DecayInput · x + DecayBias))
/// S += k ⊗ (v - Sᵀk) * sigmoid(WriteInput · x)
/// out = rms_norm(Sᵀq / sqrt(key_dim), StateNorm) * silu(MixerGate · x)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeltaNet {
    /// The number of query heads, and of key heads.
    pub key_heads: usize,
    /// The number of value heads, a multiple of `key_heads`.
    pub value_heads: usize,
    /// The width of a query or a key, at most 512.
    pub key_dim: usize,
    /// The width of a value, at most 512.
    pub value_dim: usize,
    /// How many positions the convolution spans, at most 16.
    pub taps: usize,
    /// Whether value heads go round the key heads, as in GGUF. Otherwise neighbours share one.
    pub tiled: bool,
}

impl DeltaNet {
    /// The number of values that are convolved: the queries, then the keys, then the values.
    pub const fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The key head that a value head goes with.
    pub const fn key_head(&self, value_head: usize) -> usize {
        match self.tiled {
            true => value_head % self.key_heads,
            false => value_head / (self.value_heads / self.key_heads),
        }
    }
}

/// A short convolution between two gates. With `x` as the layer's normed input:
///
/// ```text
/// b, c, v = MixerInput · x                        each as wide as x
/// out = c * convolve(b * v)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Convolution {
    /// How many positions it spans, at most 16.
    pub taps: usize,
}
