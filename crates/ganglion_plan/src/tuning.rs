//! The choices that a planner solves for. They change the speed, never the answer.

use std::sync::Arc;

use crate::{Bytes, Footprint, MAX_DRAFT, STAGING_SLOTS, Widths, footprint::MERGED_READ_BYTES};

/// How many of a dense model's missing clusters are read ahead, which is as many as flash takes at
/// once, unless [`Tuning::prefetch_depth`] says.
pub const USUAL_DENSE_GUESSES: usize = 64;

/// The same for a model with a predictor: few, so that a layer's own reads do not wait long behind
/// the clusters that it brings in.
pub const USUAL_PROMOTIONS: usize = 4;

/// The share of predicted neurons whose gate is open, and whose up and down rows are therefore
/// needed, until a model has shown its own.
pub const USUAL_OPEN_GATES: f64 = 0.8;

/// How the runtime is to use the memory that a [`Plan`](crate::Plan) gives it.
///
/// The default is what does well on most devices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// The most that the cache takes, if that is less than all that the pool can spare.
    pub cache: Option<Bytes>,
    /// The part of the cache that reads land in while decoding.
    pub stream: Bytes,
    /// The clusters that are read at the start before any other, by their places in the pack, in
    /// ascending order.
    pub hot_set: Arc<[u32]>,
    /// In order of their rows.
    pub splits: Vec<BatchSplit>,
    /// How many reads may be in flight.
    pub read_depth: usize,
    /// The longest read that neighbouring neurons share. A cluster is always one read.
    pub longest_read: Bytes,
    /// How much is read ahead for each row that decodes: a router's likeliest experts, or else
    /// clusters. `None` leaves it to the policy.
    pub prefetch_depth: Option<usize>,
    /// The most rows in a step.
    pub prefill_chunk: usize,
    /// The most tokens that are drafted for one pass, up to [`MAX_DRAFT`].
    pub draft_length: usize,
    /// Whether threads keep to their classes of core, on a machine that has several.
    pub pinned: bool,
}

/// How work and memory are divided in a step of some size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchSplit {
    /// The fewest rows that this is for.
    pub rows: usize,
    /// The share of the cache that is for single neurons. `None` leaves it to the policy.
    pub cold: Option<f32>,
    /// The share of a layer's resident work that starts on an accelerator, if there is one.
    pub dense: f32,
}

impl BatchSplit {
    /// The split for steps of at least this many `rows`.
    pub fn new(rows: usize, cold: Option<f32>, dense: f32) -> Self {
        Self { rows, cold, dense }
    }
}

impl Tuning {
    /// The default for a model of these `widths`.
    pub(crate) fn usual(widths: &Widths) -> Self {
        let usual = Self::default();
        Self {
            read_depth: if widths.ranks > 0 { STAGING_SLOTS } else { usual.read_depth },
            ..usual
        }
    }

    /// The split for a step of this many `rows`.
    pub fn split(&self, rows: usize) -> BatchSplit {
        let fitting = self.splits.iter().rfind(|split| split.rows <= rows);
        fitting.or(self.splits.first()).copied().unwrap_or(BatchSplit::new(1, None, 0.5))
    }

    /// The same tuning, less what was solved for one size of cache.
    #[must_use]
    pub fn for_any_budget(&self) -> Self {
        let splits = self.splits.iter().map(|&split| BatchSplit { cold: None, ..split });
        Self { cache: None, splits: splits.collect(), ..self.clone() }
    }

    /// The size of a `model`'s cache when the pool has `spare` bytes: at least a slot of each size,
    /// and no more than all its clusters.
    pub fn cache_within(&self, spare: usize, model: &Footprint) -> usize {
        let most = self.cache.map_or(usize::MAX, Bytes::to_usize);
        spare.min(most).clamp(model.least_cache(), model.whole_cache())
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            cache: None,
            // Enough to keep flash busy through attention.
            stream: Bytes::mib(10),
            hot_set: Arc::default(),
            splits: Vec::new(),
            read_depth: 64,
            longest_read: MERGED_READ_BYTES.into(),
            prefetch_depth: None,
            prefill_chunk: 1024,
            draft_length: MAX_DRAFT,
            pinned: true,
        }
    }
}

/// How much of a `cache` should be for single neurons, when nothing is known of how soon they fire
/// again. `token` is the size of the experts that a token goes through.
///
/// A token needs about an eighth of those. That much goes to the hot segment first, since a smaller
/// cold one would forget a neuron before the next token, and then as much to the cold one, which
/// gets a third of the rest.
pub fn usual_cold(cache: u64, token: u64) -> u64 {
    let eighth = token / 8;
    cache.saturating_sub(eighth).min(eighth) + cache.saturating_sub(2 * eighth) / 3
}

/// Where cluster `index` of a `layer` of `width` comes among those that are equally hot: each layer's
/// first, then each one's second, so that flash has work during all of them.
pub fn tie_break(layer: usize, index: usize, width: usize) -> f64 {
    // The golden ratio spreads a round that is cut short.
    (index as f64 + (layer as f64 * 0.618_034).fract()) / width as f64
}
