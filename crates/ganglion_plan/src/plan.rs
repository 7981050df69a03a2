//! A budget, divided.
//!
//! Part of a budget is spoken for as long as the engine runs. The rest is one pool, from which the
//! KV cache and a prefill's activations take what they need, step by step. Whatever they leave
//! caches clusters.

use ganglion_kernels::KvFormat;

use crate::{Bytes, DensePlan, Footprint, Shape, Tactics, Widths, workload::LEAST_CONTEXT};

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
    /// Whether an embedding table is held in memory, instead of read a token at a time.
    pub holds_table: bool,
    /// Whether every cluster is read at the start.
    pub holds_model: bool,
    /// What is set aside for an accelerator, if the workload asked for one.
    pub dense: Option<DensePlan>,
    /// How that memory is used.
    pub tactics: Tactics,
}

impl Plan {
    /// What the cache takes while the KV cache is empty.
    pub fn most_cache(&self, model: &Footprint) -> usize {
        let left = self.pool.saturating_sub(self.widths.step_bytes(self.decode));
        self.tactics.cache_within(left, model)
    }

    /// Changes to `tactics`, which may leave the cache less room than the model needs.
    pub fn follow(&mut self, tactics: Tactics, model: &Footprint) {
        self.tactics = tactics;
        self.holds_model &= self.most_cache(model) == model.whole_cache();
    }

    /// How much of a model's clusters to read at the start: all, or what leaves a prompt some room.
    pub fn first_cache(&self, model: &Footprint) -> usize {
        let kv = if self.holds_model { 0 } else { model.kv_cache(self.context.min(LEAST_CONTEXT)) };
        self.tactics.limit_cache(self.pool.saturating_sub(self.widths.step_bytes(self.decode) + kv))
    }
}
