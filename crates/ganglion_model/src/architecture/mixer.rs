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
    /// A selective state space: a matrix for each head, which every token decays, adds to and reads.
    Mamba(Mamba),
    /// The layer is a feed-forward network alone.
    Absent,
}

impl Mixer {
    /// Its attention, if it has that.
    pub const fn attention(&self) -> Option<&Attention> {
        match self {
            Self::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// How many values it hands to [`Part::MixerOutput`](crate::Part::MixerOutput).
    pub const fn width(&self, hidden: usize) -> usize {
        match self {
            Self::Attention(attention) => attention.heads * attention.value_dim(),
            Self::DeltaNet(net) => net.value_heads * net.value_dim,
            Self::Convolution(_) => hidden,
            Self::Mamba(mamba) => mamba.heads * mamba.head_dim,
            Self::Absent => 0,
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
    /// The width of a query or a key, at most 512 unless it is [latent](KvSource::Latent).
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
    /// How queries grow with their position.
    #[serde(default, skip_serializing_if = "is_default")]
    pub temperature: Option<Temperature>,
    /// What chooses the positions that a token sees, if it does not see them all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexer: Option<Indexer>,
}

stable_debug!(Attention { heads, kv_heads, head_dim, scale, rope, window; kv, normalize_values, temperature, indexer });

impl Attention {
    /// How many heads it adds to the KV cache.
    pub const fn cached_heads(&self) -> usize {
        if matches!(self.kv, KvSource::Layer(_) | KvSource::Target) { 0 } else { self.kv_heads }
    }

    /// Whether it could attend to the keys and values that an `owner` caches.
    pub fn can_share(&self, owner: &Self) -> bool {
        (owner.cached_heads(), owner.head_dim) == (self.kv_heads, self.head_dim)
            && owner.latent().is_none()
    }

    /// Its compression, if it is latent attention.
    pub const fn latent(&self) -> Option<Latent> {
        if let KvSource::Latent(latent) = self.kv { Some(latent) } else { None }
    }

    /// How many values each head gives.
    pub const fn value_dim(&self) -> usize {
        if let Some(latent) = self.latent() { latent.value_dim } else { self.head_dim }
    }
}

/// Multiplies the queries at position `p` by `1 + rate * ln(1 + floor(p / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Temperature {
    /// How fast they grow.
    pub rate: f32,
    /// How many positions share a factor.
    pub period: usize,
}

/// Multi-head latent attention. The cache has one vector for a position, which is every head's key
/// and, without its rotated end, every head's value. With `x` as the layer's normed input:
///
/// ```text
/// c, r = LatentDown · x                           key = rms_norm(c, LatentNorm), rope(r)
/// q, s = Query · rms_norm(QueryDown · x)          query = KeyUp · q, rope(s), for each head
/// out = ValueUp · attention                       for each head
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Latent {
    /// The width of `c`, at most 512. The rest of [`Attention::head_dim`] is `r`.
    pub rank: usize,
    /// The rows of [`Part::QueryDown`](crate::Part::QueryDown). Without that, queries come from `x`.
    pub query_rank: Option<usize>,
    /// The width of a head's `q`.
    pub query_dim: usize,
    /// The width of a head's output.
    pub value_dim: usize,
    /// Whether RoPE turns neighbouring elements against each other.
    pub pairs_adjacent: bool,
    /// What its two norms add to the mean square.
    pub norm_eps: f32,
}

/// Sparse attention. Positions form blocks, and a token sees the best-scoring whole blocks and the
/// positions after the last of them:
///
/// ```text
/// key = rope(rms_norm(mean of IndexKey · x over the block)), at the block's first position
/// score = Σ relu(key · rope(rms_norm(IndexQuery · x))), over the heads
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Indexer {
    /// The number of query heads.
    pub heads: usize,
    /// The width of a query or a key.
    pub head_dim: usize,
    /// The number of positions in a block, at most 32.
    pub block: usize,
    /// How many blocks a token sees.
    pub budget: usize,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// A vector that all the heads share.
    Latent(Latent),
    /// In an [assistant](crate::DraftHead::Assistant), the cache of the model that it drafts for.
    Target,
}

/// A gated delta network. With `x` as the layer's normed input, and a state `S` for each value head:
///
/// ```text
/// q, k, v = silu(convolve(MixerInput · x))        q and k scaled to length 1
/// S *= exp(DecayScale * softplus(DecayInput · x + DecayBias))
/// S += k ⊗ (v - Sᵀk) * sigmoid(WriteInput · x)
/// out = rms_norm(Sᵀq / sqrt(key_dim), StateNorm) * silu(MixerGate · x)
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Whether the output's gate is a sigmoid, in place of SiLU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sigmoid_gate: bool,
    /// Whether it has [`Part::GroupedInput`](crate::Part::GroupedInput).
    #[serde(default, skip_serializing_if = "is_default")]
    pub grouped_input: bool,
    /// Whether it has [`Part::GroupedGates`](crate::Part::GroupedGates).
    #[serde(default, skip_serializing_if = "is_default")]
    pub grouped_gates: bool,
}

stable_debug!(DeltaNet {
    key_heads, value_heads, key_dim, value_dim, taps, tiled; sigmoid_gate, grouped_input, grouped_gates
});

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

/// Mamba-2. With `u` as the layer's normed input, and a state `S` for each head:
///
/// ```text
/// x, B, C, step = MixerInput · u                  the first three through silu(convolve(…))
/// dt = softplus(step + DecayBias)
/// S = S * exp(DecayScale * dt) + B ⊗ x * dt
/// out = rms_norm((Sᵀ C + x * Skip) * silu(MixerGate · u), StateNorm), for each group
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mamba {
    /// The number of heads, a multiple of `groups`.
    pub heads: usize,
    /// The width of a head's `x`, at most 512.
    pub head_dim: usize,
    /// How many runs of heads there are, each with a `B` and a `C`.
    pub groups: usize,
    /// The width of `B` and of `C`, at most 512.
    pub state_dim: usize,
    /// How many positions the convolution spans, at most 16.
    pub taps: usize,
}

impl Mamba {
    /// The number of values that are convolved: each head's `x`, each group's `B`, and each one's `C`.
    pub const fn channels(&self) -> usize {
        self.heads * self.head_dim + 2 * self.groups * self.state_dim
    }
}
