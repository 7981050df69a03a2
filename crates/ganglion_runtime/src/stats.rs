//! Statistics that any thread can read while the runtime is running.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bevy_ecs::prelude::*;
use ganglion_plan::Bytes;

use crate::Counters;

/// An engine's totals since it was built, and its current memory use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of tokens generated, over all replies.
    pub generated_tokens: u64,
    /// The memory used by weights, KV caches and activations. The tokenizer and the threads' scratch buffers
    /// also count against the memory budget, but are not included here.
    pub memory: Bytes,
    /// The number of cache lookups: of clusters, or of single neurons in a model with a predictor.
    pub lookups: u64,
    /// The number of those lookups that needed no read from flash.
    pub hits: u64,
    /// The total bytes read from flash.
    pub flash_bytes: Bytes,
    /// The number of prompt tokens that running requests have yet to prefill. It is updated after each layer,
    /// so it can drive a progress bar.
    pub unread_tokens: u64,
}

/// A handle to the latest [`Stats`]. Clones share the values, and reading never blocks.
#[derive(Clone, Debug, Default, Resource)]
pub struct LiveStats(Arc<Atomics>);

#[derive(Debug, Default)]
struct Atomics {
    generated_tokens: AtomicU64,
    memory: AtomicU64,
    lookups: AtomicU64,
    hits: AtomicU64,
    flash_bytes: AtomicU64,
    unread_tokens: AtomicU64,
}

impl LiveStats {
    /// The latest values. Some fields may be one step newer than others.
    pub fn get(&self) -> Stats {
        Stats {
            generated_tokens: self.0.generated_tokens.load(Relaxed),
            memory: Bytes(self.0.memory.load(Relaxed)),
            lookups: self.0.lookups.load(Relaxed),
            hits: self.0.hits.load(Relaxed),
            flash_bytes: Bytes(self.0.flash_bytes.load(Relaxed)),
            unread_tokens: self.0.unread_tokens.load(Relaxed),
        }
    }

    pub(crate) fn set_unread_tokens(&self, tokens: usize) {
        self.0.unread_tokens.store(tokens as u64, Relaxed);
    }

    pub(crate) fn count_token(&self) {
        self.0.generated_tokens.fetch_add(1, Relaxed);
    }

    pub(crate) fn publish(&self, memory: usize, counters: Counters) {
        let (lookups, hits) = counters.lookups_and_hits();
        self.0.memory.store(memory as u64, Relaxed);
        self.0.lookups.store(lookups, Relaxed);
        self.0.hits.store(hits, Relaxed);
        self.0.flash_bytes.store(counters.flash_bytes, Relaxed);
    }
}
