//! What a reply took, and what a model's cache has done.

use std::time::Duration;

use bevy_ecs::prelude::*;

/// The counts and times of one reply. Prefill ends with the first token, and decoding is the rest.
///
/// For a best-of-N request, decoding lasts until the last candidate ends, and every figure but
/// [`generated_tokens`](Self::generated_tokens()) covers all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was already in the KV cache.
    pub reused_tokens: usize,
    /// The length of the reply, with its end token.
    pub generated_tokens: usize,
    /// How many tokens the candidates that lost a best-of decoded, after their first.
    pub discarded_tokens: usize,
    /// How many tokens were drafted.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
    /// The time to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
    /// What the cache did while decoding.
    #[doc(hidden)]
    pub decode: Counters,
    /// What the cache has done since the model was opened, loading included.
    #[doc(hidden)]
    pub lifetime: Counters,
}

impl Usage {
    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How much of the prompt was in a KV cache already.
    pub fn reused_tokens(&self) -> usize {
        self.reused_tokens
    }

    /// The length of the reply, with its end token.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    /// How many tokens were drafted.
    pub fn drafted_tokens(&self) -> usize {
        self.drafted_tokens
    }

    /// How many of the draft tokens were right.
    pub fn accepted_tokens(&self) -> usize {
        self.accepted_tokens
    }

    /// The time to the first token.
    pub fn prefill_time(&self) -> Duration {
        self.prefill_time
    }

    /// The time from the first token to the last.
    pub fn decode_time(&self) -> Duration {
        self.decode_time
    }

    /// The prompt's tokens that were computed, over the time to the first token.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prompt_tokens - self.reused_tokens, self.prefill_time)
    }

    /// The tokens after the first, over their time. Zero if there were none. The candidates of a
    /// best-of are counted together.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.generated_tokens.saturating_sub(1) + self.discarded_tokens, self.decode_time)
    }

    /// The share of the clusters needed in decoding that took no read, from 0 to 1. A cluster that
    /// was read ahead is a miss. In a model with a predictor it is the share of the neurons.
    pub fn cache_hit_rate(&self) -> f64 {
        self.decode.hit_rate()
    }

    /// The bytes read from flash in decoding.
    pub fn decode_flash_bytes(&self) -> u64 {
        self.decode.flash_bytes
    }

    /// The bytes of weights that decoding computed with, counted once for each pass.
    pub fn decode_weight_bytes(&self) -> u64 {
        self.decode.weight_bytes
    }

    /// How many reads in decoding took longer than a simulated device
    /// would have, because the real one was slower.
    pub fn slow_reads(&self) -> u64 {
        self.decode.slow_reads
    }

    /// The bytes read from flash since the engine was built, loading and earlier replies included.
    pub fn lifetime_flash_bytes(&self) -> u64 {
        self.lifetime.flash_bytes
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// Counts of what a model's cache has done.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// How many times a layer needed a cluster.
    pub lookups: u64,
    /// How many of those took no read. A cluster that was prefetched is a miss.
    pub hits: u64,
    /// How many clusters were dropped from memory.
    pub evictions: u64,
    /// How many clusters were prefetched.
    pub prefetches: u64,
    /// How many of those were then needed.
    pub useful_prefetches: u64,
    /// How many reads landed after one that was submitted later.
    pub overtaken_reads: u64,
    /// How many reads took longer than a simulated device would have, since the real one is slower.
    pub slow_reads: u64,
    /// All that was read from flash.
    pub flash_bytes: u64,
    /// The size of the weights that were computed with, counted once for each pass.
    pub weight_bytes: u64,
    /// How many reads have landed.
    pub reads: u64,
    /// The neurons of the experts that rows went through, if they are bundles, counted for each row.
    pub neurons_offered: u64,
    /// How many of those were predicted. Without a predictor, all are.
    pub neurons_predicted: u64,
    /// How many of those had a gate that was not zero.
    pub open_gates: u64,
    /// How many of those had an activation that was not zero.
    pub neurons_fired: u64,
    /// How many times a layer with a predictor needed a neuron, for any number of rows.
    pub neuron_lookups: u64,
    /// How many of those took no read.
    pub neuron_hits: u64,
    /// The needed neurons that an accelerator computed, counted for each row. It does not say which
    /// of them were open, or fired.
    pub neurons_accelerated: u64,
}

impl Counters {
    /// The lookups and the hits: of neurons where there is a predictor, and otherwise of clusters.
    pub fn lookups_and_hits(&self) -> (u64, u64) {
        if self.neuron_lookups > 0 {
            (self.neuron_lookups, self.neuron_hits)
        } else {
            (self.lookups, self.hits)
        }
    }

    /// The share of those lookups that were hits, from 0 to 1. It is 1 if there were none.
    pub fn hit_rate(&self) -> f64 {
        match self.lookups_and_hits() {
            (0, _) => 1.0,
            (lookups, hits) => hits as f64 / lookups as f64,
        }
    }

    pub(crate) fn since(self, earlier: Self) -> Self {
        self.zip(earlier, |own, earlier| own - earlier)
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.zip(other, |own, other| own + other)
    }

    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            lookups: join(self.lookups, other.lookups),
            hits: join(self.hits, other.hits),
            evictions: join(self.evictions, other.evictions),
            prefetches: join(self.prefetches, other.prefetches),
            useful_prefetches: join(self.useful_prefetches, other.useful_prefetches),
            overtaken_reads: join(self.overtaken_reads, other.overtaken_reads),
            slow_reads: join(self.slow_reads, other.slow_reads),
            flash_bytes: join(self.flash_bytes, other.flash_bytes),
            weight_bytes: join(self.weight_bytes, other.weight_bytes),
            reads: join(self.reads, other.reads),
            neurons_offered: join(self.neurons_offered, other.neurons_offered),
            neurons_predicted: join(self.neurons_predicted, other.neurons_predicted),
            open_gates: join(self.open_gates, other.open_gates),
            neurons_fired: join(self.neurons_fired, other.neurons_fired),
            neuron_lookups: join(self.neuron_lookups, other.neuron_lookups),
            neuron_hits: join(self.neuron_hits, other.neuron_hits),
            neurons_accelerated: join(self.neurons_accelerated, other.neurons_accelerated),
        }
    }
}
