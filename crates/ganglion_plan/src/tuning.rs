//! The settings that a planner chooses. They change the speed, never the answer.

use std::sync::Arc;

use crate::{Bytes, Footprint, MAX_DRAFT, STAGING_SLOTS, Widths, footprint::MERGED_READ_BYTES};

/// The default [`Tuning::prefetch_depth`] for a dense model, in clusters: as many reads as flash takes
/// at once.
pub const DEFAULT_DENSE_PREFETCH: usize = 64;

/// The default [`Tuning::prefetch_depth`] for a model with a predictor, in clusters promoted to the hot
/// segment. It is small, so that a layer's own reads do not wait long behind them.
pub const USUAL_PROMOTIONS: usize = 4;

/// The assumed share of predicted neurons whose gate is open, and whose up and down rows are therefore
/// needed, until it has been measured for a model.
pub const USUAL_OPEN_GATES: f64 = 0.8;

/// How the runtime is to use the memory that a [`Plan`](crate::Plan) gives it.
///
/// The default is what does well on most devices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// An upper limit on the cache. With `None` it takes all that the pool can spare.
    pub cache: Option<Bytes>,
    /// The size of the ring that clusters stream through while decoding. It is part of the cache.
    pub stream: Bytes,
    /// The clusters that are loaded first, as ascending indices into the pack's clusters.
    pub hot_set: Arc<[u32]>,
    /// The splits for each batch size, in ascending order of rows.
    pub splits: Vec<BatchSplit>,
    /// How many reads may be in flight.
    pub read_depth: usize,
    /// The maximum size of a read that merges neighbouring neurons. A cluster is always one read.
    pub longest_read: Bytes,
    /// How much is prefetched while decoding: experts per row for a MoE model, and otherwise clusters.
    /// `None` leaves it to the policy.
    pub prefetch_depth: Option<usize>,
    /// The maximum number of rows (tokens) in a step.
    pub prefill_chunk: usize,
    /// The maximum number of draft tokens per pass, up to [`MAX_DRAFT`].
    pub draft_length: usize,
    /// Whether threads are pinned to their core classes, on a machine that has several.
    pub pinned: bool,
}

/// How work and memory are divided in a step of some size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchSplit {
    /// The smallest batch size that this split applies to.
    pub rows: usize,
    /// The cold segment's share of the cache, which holds single neurons. `None` leaves it to the policy.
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

    /// The same tuning without the settings that depend on the budget: the cache limit and the cold shares.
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

/// The default size of the cold segment in a `cache` of this many bytes, when there is no activation
/// profile. `token` is the size of the experts that one token goes through.
///
/// A token needs about an eighth of `token`. The hot segment gets that much first, since a smaller cold
/// segment would evict a neuron before the next token. The cold segment gets the next eighth, and a
/// third of the rest.
pub fn usual_cold(cache: u64, token: u64) -> u64 {
    let eighth = token / 8;
    cache.saturating_sub(eighth).min(eighth) + cache.saturating_sub(2 * eighth) / 3
}

/// A sort key that breaks ties between equally hot clusters, for cluster `index` of a `layer` with
/// `width` clusters. It takes each layer's first cluster, then each one's second, and so on, which
/// spreads the misses evenly and keeps flash busy in every layer.
pub fn tie_break(layer: usize, index: usize, width: usize) -> f64 {
    // If the cache fills partway through a round, the golden ratio spreads that round across the layers.
    (index as f64 + (layer as f64 * 0.618_034).fract()) / width as f64
}
