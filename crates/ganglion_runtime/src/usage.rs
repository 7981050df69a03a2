//! Token counts and timings of a reply, and the weight cache's counters.

use std::time::Duration;

use bevy_ecs::prelude::*;

/// The token counts and timings of one reply. Prefill lasts until the first token, and decoding is the rest.
///
/// For a best-of-N request, decoding lasts until the last candidate ends, and every figure but
/// [`generated_tokens`](Self::generated_tokens()) covers all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt, in tokens.
    pub prompt_tokens: usize,
    /// The number of prompt tokens that were reused from a KV cache (prefix caching).
    pub reused_tokens: usize,
    /// The length of the reply in tokens, including any end token.
    pub generated_tokens: usize,
    /// The number of tokens that the losing best-of-N candidates decoded after their first.
    pub discarded_tokens: usize,
    /// The number of draft tokens proposed by speculative decoding.
    pub drafted_tokens: usize,
    /// The number of draft tokens that were accepted.
    pub accepted_tokens: usize,
    /// The time to first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
    /// The weight cache's counters for the decoding phase.
    #[doc(hidden)]
    pub decode: Counters,
    /// The weight cache's counters since the model was opened, including loading.
    #[doc(hidden)]
    pub lifetime: Counters,
}

impl Usage {
    /// The length of the prompt, in tokens.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// The number of prompt tokens that were reused from a KV cache (prefix caching).
    pub fn reused_tokens(&self) -> usize {
        self.reused_tokens
    }

    /// The length of the reply in tokens, including any end token.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    /// The number of draft tokens proposed by speculative decoding.
    pub fn drafted_tokens(&self) -> usize {
        self.drafted_tokens
    }

    /// The number of draft tokens that were accepted.
    pub fn accepted_tokens(&self) -> usize {
        self.accepted_tokens
    }

    /// The time to first token.
    pub fn prefill_time(&self) -> Duration {
        self.prefill_time
    }

    /// The time from the first token to the last.
    pub fn decode_time(&self) -> Duration {
        self.decode_time
    }

    /// Prefill speed: the prompt tokens that were not reused, divided by the time to first token.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prompt_tokens - self.reused_tokens, self.prefill_time)
    }

    /// Decoding speed: the tokens after the first, divided by the decoding time, or zero if there were none.
    /// The tokens of all best-of-N candidates are counted.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.generated_tokens.saturating_sub(1) + self.discarded_tokens, self.decode_time)
    }

    /// The weight cache's hit rate during decoding, from 0 to 1. It counts clusters, or neurons in a model
    /// with a predictor. A prefetched cluster counts as a miss.
    pub fn cache_hit_rate(&self) -> f64 {
        self.decode.hit_rate()
    }

    /// The bytes read from flash during decoding.
    pub fn decode_flash_bytes(&self) -> u64 {
        self.decode.flash_bytes
    }

    /// The bytes of weights that decoding computed with, counted once per forward pass.
    pub fn decode_weight_bytes(&self) -> u64 {
        self.decode.weight_bytes
    }

    /// The number of reads during decoding in which the real storage was slower than the simulated device.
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

/// Counters of a model's cache lookups and flash reads.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// How many times a layer needed a cluster.
    pub lookups: u64,
    /// How many lookups needed no read from flash. A prefetched cluster counts as a miss.
    pub hits: u64,
    /// How many clusters were dropped from memory.
    pub evictions: u64,
    /// How many clusters were prefetched.
    pub prefetches: u64,
    /// How many prefetched clusters were then used.
    pub useful_prefetches: u64,
    /// How many reads completed after a read that was submitted later.
    pub overtaken_reads: u64,
    /// How many reads took longer on the real storage than they would have on the simulated device.
    pub slow_reads: u64,
    /// The total bytes read from flash.
    pub flash_bytes: u64,
    /// The bytes of weights that were computed with, counted once per forward pass.
    pub weight_bytes: u64,
    /// How many reads have completed.
    pub reads: u64,
    /// In a sparse model, the number of neurons in the experts that each row was routed to, summed over rows.
    pub neurons_offered: u64,
    /// How many of the offered neurons the predictor selected. Without a predictor, all are selected.
    pub neurons_predicted: u64,
    /// How many of the predicted neurons had a nonzero gate.
    pub open_gates: u64,
    /// How many of the neurons with a nonzero gate had a nonzero activation.
    pub neurons_fired: u64,
    /// How many times a layer with a predictor needed a neuron. Rows that need the same neuron count once.
    pub neuron_lookups: u64,
    /// How many neuron lookups needed no read from flash.
    pub neuron_hits: u64,
    /// How many needed neurons an accelerator computed, summed over rows. An accelerator does not report
    /// which of them had a nonzero gate or activation.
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

    /// The hit rate, from 0 to 1, by [`Self::lookups_and_hits`]. It is 1 if there were no lookups.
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
