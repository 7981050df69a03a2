//! How a memory budget is divided.
//!
//! Part of a budget is reserved for as long as the engine runs. The rest is one pool, from which the KV
//! cache and a prefill's activations take what they need at each step. Whatever they leave holds
//! weights: first any fixed weights that the plan could not pin, and then clusters.

use ganglion_kernels::KvFormat;

use crate::{Bytes, DensePlan, Footprint, Shape, Tuning, Widths};

/// The context that a budget must have room for when none is asked for.
pub(crate) const MIN_CONTEXT: usize = 512;

/// How the runtime is to spend a budget.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The whole budget.
    pub budget: Bytes,
    /// The bytes that the KV cache, the activations and the cached clusters share.
    pub pool: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The number of threads that compute.
    pub threads: usize,
    /// How keys and values are stored.
    pub kv: KvFormat,
    /// The widths of the activations.
    pub widths: Widths,
    /// The activations that are always allocated, which are enough to decode.
    pub decode: Shape,
    /// Whether the fixed weights are pinned in memory, outside the pool. Otherwise only the room to
    /// stream them through is reserved.
    pub pins_fixed: bool,
    /// The minimum budget that pins the fixed weights.
    pub pinning_budget: Bytes,
    /// Whether the embedding table is held in memory, instead of being read from flash for each token.
    pub holds_table: bool,
    /// Whether every cluster fits in memory and is read at the start.
    pub holds_model: bool,
    /// What is set aside for an accelerator, if the workload asked for one.
    pub dense: Option<DensePlan>,
    /// The settings that affect only speed.
    pub tuning: Tuning,
    pub(crate) step_bytes: fn(&Widths, Shape) -> usize,
}

/// How the memory for weights is divided, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WeightShares {
    /// For the fixed weights, and for the embedding table if it is held in memory.
    pub fixed: usize,
    /// For clusters and single neurons.
    pub cache: usize,
}

impl Plan {
    /// The size of the activations for a step of this `shape`, or for decoding if that is more.
    pub fn step_bytes(&self, shape: Shape) -> usize {
        (self.step_bytes)(&self.widths, shape.union(self.decode))
    }

    /// Divides memory between a `model`'s fixed weights and its cache, when the pool has `spare` bytes
    /// for weights and they may take `limit` in all. Each always gets at least its minimum.
    pub fn weight_shares(&self, model: &Footprint, spare: usize, limit: usize) -> WeightShares {
        let table = if self.holds_table { model.table } else { 0 };
        let (outside, ring) = match self.pins_fixed {
            true => (model.fixed + table, 0),
            // Keep room for the stream ring, so that a cluster's read overlaps compute on earlier clusters.
            false => (model.least_fixed, self.tuning.stream.to_usize()),
        };
        let total = spare.max(model.least_cache()).saturating_add(outside).min(limit);
        let ring = ring.min(model.whole_cache() / 2).max(model.least_cache());
        let fixed = match total.saturating_sub(ring) {
            room if room >= model.fixed + table => model.fixed + table,
            room => room.clamp(model.least_fixed, model.fixed),
        };
        WeightShares { fixed, cache: self.tuning.cache_within(total.saturating_sub(fixed), model) }
    }

    /// How many of the pool's `spare` bytes (those above the minimum cache) may go to optional data
    /// that only saves time: a third, or all that the weights cannot use if that is more.
    pub fn allowance(&self, model: &Footprint, spare: usize) -> usize {
        (spare / 3).max(self.surplus(model, spare))
    }

    /// How many of the `spare` bytes may hold old pages, when the weights may take `limit`. Old pages
    /// are KV pages that have left a sliding window. They are seldom reused, so they never displace
    /// weights of a model that fits in memory.
    pub fn old_page_allowance(&self, model: &Footprint, spare: usize, limit: usize) -> usize {
        match self.holds_model {
            // The other half is for the next chunk of a prompt.
            true if limit >= model.whole() => self.surplus(model, spare) / 2,
            true => 0,
            false => spare.min(limit) / 10,
        }
    }

    /// The part of `spare` that is left once all the weights are in memory.
    fn surplus(&self, model: &Footprint, spare: usize) -> usize {
        let unpinned = if self.pins_fixed { 0 } else { model.unpinned() };
        spare.saturating_sub(unpinned + model.whole_cache() - model.least_cache())
    }

    /// The weights' shares while the KV caches take `kv` bytes and no prefill is running.
    pub fn decoding_shares(&self, model: &Footprint, kv: usize) -> WeightShares {
        let spare = self.pool.saturating_sub(self.step_bytes(self.decode) + kv);
        self.weight_shares(model, spare, usize::MAX)
    }

    /// The maximum size of the weight cache, which it has while the KV cache is empty.
    pub fn most_cache(&self, model: &Footprint) -> usize {
        self.decoding_shares(model, 0).cache
    }

    /// Records the bytes that the accelerator actually uses besides its library, which must be within
    /// its allowance. The difference goes to the pool.
    pub fn settle_dense(&mut self, sessions: usize) {
        if let Some(dense) = &mut self.dense {
            let before = std::mem::replace(&mut dense.sessions, sessions);
            self.pool = self.pool + before - sessions;
            self.tuning.cache.iter_mut().for_each(|cache| {
                cache.0 = (cache.0 + before as u64).saturating_sub(sessions as u64);
            });
        }
    }

    /// Adopts `tuning`, and clears [`holds_model`](Self::holds_model) if its cache is too small for all
    /// the clusters.
    pub fn follow(&mut self, tuning: Tuning, model: &Footprint) {
        self.tuning = tuning;
        self.holds_model &= self.most_cache(model) == model.whole_cache();
    }

    /// The weights' shares at load: the whole model if it fits, and otherwise what leaves room for a
    /// short prompt's KV cache.
    pub fn first_shares(&self, model: &Footprint) -> WeightShares {
        let kv = if self.holds_model { 0 } else { model.kv_cache(self.context.min(MIN_CONTEXT)) };
        self.decoding_shares(model, kv)
    }
}
