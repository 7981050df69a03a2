//! A budget, divided.
//!
//! Part of a budget is spoken for as long as the engine runs. The rest is one pool, from which the
//! KV cache and a prefill's activations take what they need, step by step. Whatever they leave holds
//! weights: first any that every token needs and the plan could not pin, and then clusters.

use ganglion_kernels::KvFormat;

use crate::{Bytes, DensePlan, Footprint, Shape, Tuning, Widths};

/// The context that a budget must have room for when none is asked for.
pub(crate) const LEAST_CONTEXT: usize = 512;

/// How the runtime is to spend a budget.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The whole budget.
    pub budget: Bytes,
    /// What the KV cache, the activations and the cached clusters share, in bytes.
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
    /// Whether the weights that every token needs are pinned, outside the pool. Otherwise only the
    /// room to stream them through is.
    pub pins_fixed: bool,
    /// The least budget that would pin them.
    pub pinning_budget: Bytes,
    /// Whether an embedding table is held in memory, instead of read a token at a time.
    pub holds_table: bool,
    /// Whether every cluster is read at the start.
    pub holds_model: bool,
    /// What is set aside for an accelerator, if the workload asked for one.
    pub dense: Option<DensePlan>,
    /// How that memory is used.
    pub tuning: Tuning,
    pub(crate) step_bytes: fn(&Widths, Shape) -> usize,
}

/// How the memory for weights is divided, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WeightShares {
    /// For the weights that every token needs, and an embedding table that is held.
    pub fixed: usize,
    /// For clusters and single neurons.
    pub cache: usize,
}

impl Plan {
    /// The size of the activations for a step of this `shape`, or for decoding if that is more.
    pub fn step_bytes(&self, shape: Shape) -> usize {
        (self.step_bytes)(&self.widths, shape.union(self.decode))
    }

    /// What a `model`'s weights get when the pool has `spare` bytes for them, and they may take
    /// `limit` in all. Each segment gets its least in any case.
    pub fn weight_shares(&self, model: &Footprint, spare: usize, limit: usize) -> WeightShares {
        let table = if self.holds_table { model.table } else { 0 };
        let (outside, ring) = match self.pins_fixed {
            true => (model.fixed + table, 0),
            // A cluster's read has to overlap the computing of those before it.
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

    /// How much of the pool's `spare` bytes, beyond the cache's least, may go to what only saves time:
    /// all that the weights have no use for, or else a third.
    pub fn allowance(&self, model: &Footprint, spare: usize) -> usize {
        (spare / 3).max(self.surplus(model, spare))
    }

    /// How much of those may go to the pages that prompts have left behind a sliding window, which
    /// are seldom of use, while the weights may take `limit`. They displace none of a model that fits.
    pub fn old_page_allowance(&self, model: &Footprint, spare: usize, limit: usize) -> usize {
        match self.holds_model {
            // The other half is for the next chunk of a prompt.
            true if limit >= model.whole() => self.surplus(model, spare) / 2,
            true => 0,
            false => spare.min(limit) / 10,
        }
    }

    /// What the weights have no use for.
    fn surplus(&self, model: &Footprint, spare: usize) -> usize {
        let unpinned = if self.pins_fixed { 0 } else { model.unpinned() };
        spare.saturating_sub(unpinned + model.whole_cache() - model.least_cache())
    }

    /// What the weights take while the KV caches take `kv` bytes, and no prompt is being read.
    pub fn decoding_shares(&self, model: &Footprint, kv: usize) -> WeightShares {
        let spare = self.pool.saturating_sub(self.step_bytes(self.decode) + kv);
        self.weight_shares(model, spare, usize::MAX)
    }

    /// What the cache takes while the KV cache is empty.
    pub fn most_cache(&self, model: &Footprint) -> usize {
        self.decoding_shares(model, 0).cache
    }

    /// Sets what the accelerator takes besides its library, up to its allowance. The pool has the rest.
    pub fn settle_dense(&mut self, sessions: usize) {
        if let Some(dense) = &mut self.dense {
            let before = std::mem::replace(&mut dense.sessions, sessions);
            self.pool = self.pool + before - sessions;
            self.tuning.cache.iter_mut().for_each(|cache| {
                cache.0 = (cache.0 + before as u64).saturating_sub(sessions as u64);
            });
        }
    }

    /// Changes to `tuning`, which may leave the cache less room than the model needs.
    pub fn follow(&mut self, tuning: Tuning, model: &Footprint) {
        self.tuning = tuning;
        self.holds_model &= self.most_cache(model) == model.whole_cache();
    }

    /// How much of a model to read at the start: all, or what leaves a prompt some room.
    pub fn first_shares(&self, model: &Footprint) -> WeightShares {
        let kv = if self.holds_model { 0 } else { model.kv_cache(self.context.min(LEAST_CONTEXT)) };
        self.decoding_shares(model, kv)
    }
}
