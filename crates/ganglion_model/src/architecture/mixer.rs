//! Mixers, which pass information between positions: attention over a KV cache, or a recurrent layer with a
//! state of fixed size.

use serde::{Deserialize, Serialize};

use super::{is_default, stable_debug};

/// The part of a layer that passes information from earlier positions to a token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mixer {
    /// Causal attention over a KV cache.
    Attention(Attention),
    /// Gated DeltaNet: linear attention with a state matrix for each head.
    DeltaNet(DeltaNet),
    /// A gated convolution over the last few tokens.
    Convolution(Convolution),
    /// Mamba-2: a selective state space with a state matrix for each head.
    Mamba(Mamba),
    /// No mixer: the layer has only a feed-forward network.
    Absent,
}

impl Mixer {
    /// The attention settings, or `None` for another kind of mixer.
    pub const fn attention(&self) -> Option<&Attention> {
        match self {
            Self::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// The width of the mixer's result, which is the input of [`Part::MixerOutput`](crate::Part::MixerOutput).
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
    /// The sliding window: how many recent positions a token attends to, including its own. `None` is global attention.
    pub window: Option<usize>,
    /// Where its keys and values come from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kv: KvSource,
    /// Whether each head's value is scaled to a root mean square of one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub normalize_values: bool,
    /// Position-dependent scaling of the queries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub temperature: Option<Temperature>,
    /// For sparse attention, the indexer that selects the positions to attend to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexer: Option<Indexer>,
}

stable_debug!(Attention { heads, kv_heads, head_dim, scale, rope, window; kv, normalize_values, temperature, indexer });

impl Attention {
    /// The number of heads that this layer stores in the KV cache.
    pub const fn cached_heads(&self) -> usize {
        if matches!(self.kv, KvSource::Layer(_) | KvSource::Target) { 0 } else { self.kv_heads }
    }

    /// Whether this layer's shapes allow it to use the keys and values cached by the layer `owner`.
    pub fn can_share(&self, owner: &Self) -> bool {
        (owner.cached_heads(), owner.head_dim) == (self.kv_heads, self.head_dim)
            && owner.latent().is_none()
    }

    /// The settings of latent attention, or `None` for ordinary attention.
    pub const fn latent(&self) -> Option<Latent> {
        if let KvSource::Latent(latent) = self.kv { Some(latent) } else { None }
    }

    /// The width of each head's output.
    pub const fn value_dim(&self) -> usize {
        if let Some(latent) = self.latent() { latent.value_dim } else { self.head_dim }
    }
}

/// Multiplies the queries at position `p` by `1 + rate * ln(1 + floor(p / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Temperature {
    /// How fast the scale grows with position.
    pub rate: f32,
    /// How many positions share a factor.
    pub period: usize,
}

/// Multi-head latent attention (MLA). The KV cache holds one vector per position. It serves as every head's
/// key and, without its RoPE part, as every head's value. With `x` as the layer's normed input:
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
    /// The number of rows in [`Part::QueryDown`](crate::Part::QueryDown). With `None`, queries are projected
    /// directly from `x`.
    pub query_rank: Option<usize>,
    /// The width of a head's `q`.
    pub query_dim: usize,
    /// The width of a head's output.
    pub value_dim: usize,
    /// Whether RoPE pairs adjacent elements, rather than the two halves.
    pub pairs_adjacent: bool,
    /// The epsilon of its two RMS norms.
    pub norm_eps: f32,
}

/// Sparse attention. Positions are grouped in blocks, and a token attends to the top-scoring complete blocks,
/// plus the positions after the last complete block:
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
    /// The number of blocks that a token attends to.
    pub budget: usize,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KvSource {
    /// The layer has its own key matrix and value matrix.
    #[default]
    Own,
    /// The key matrix gives both. A value is the key before its norm and RoPE.
    Key,
    /// The cache of this earlier layer, whose KV heads have the same shape.
    Layer(usize),
    /// A compressed vector that all heads share.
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
    /// Whether value head `h` uses key head `h % key_heads`, as in GGUF. Otherwise consecutive value heads
    /// share a key head.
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
    /// The number of groups of heads. Each group has its own `B` and `C`.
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
