//! Figures that any thread can read while the runtime works.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bevy_ecs::prelude::*;
use ganglion_plan::Bytes;

use crate::Counters;

/// What an engine has done since it was built, and the memory that it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The tokens of all its replies.
    pub generated_tokens: u64,
    /// What its weights, KV caches and activations take. The tokenizer and the threads' scratch are
    /// in the budget too, and are not counted here.
    pub memory: Bytes,
    /// How often a layer has needed a cluster or, in a model with a predictor, a neuron.
    pub lookups: u64,
    /// How many of those took no read.
    pub hits: u64,
    /// All that it has read from flash.
    pub flash_bytes: Bytes,
    /// How many tokens of the prompts that are being served have yet to be computed. It falls with each layer.
    pub unread_tokens: u64,
}

/// The [`Stats`] as of the last step. Clones share them, and reading never waits.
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
    /// The latest figures. Some may be a step newer than others.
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
