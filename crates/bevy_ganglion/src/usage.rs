//! What a reply took.

use std::time::Duration;

/// The counts and times of one reply. Prefill ends with the first token, and decoding is the rest.
///
/// For a [best of several](crate::Request::best_of), decoding lasts until the last candidate ends,
/// and every figure but [`generated_tokens`](Self::generated_tokens) covers all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage(pub(crate) ganglion_runtime::Usage);

impl Usage {
    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.0.prompt_tokens
    }

    /// How much of the prompt was in a KV cache already.
    pub fn reused_tokens(&self) -> usize {
        self.0.reused_tokens
    }

    /// The length of the reply, with its end token.
    pub fn generated_tokens(&self) -> usize {
        self.0.generated_tokens
    }

    /// How many tokens were guessed ahead.
    pub fn drafted_tokens(&self) -> usize {
        self.0.drafted_tokens
    }

    /// How many of the guesses were right.
    pub fn accepted_tokens(&self) -> usize {
        self.0.accepted_tokens
    }

    /// The time to the first token.
    pub fn prefill_time(&self) -> Duration {
        self.0.prefill_time
    }

    /// The time from the first token to the last.
    pub fn decode_time(&self) -> Duration {
        self.0.decode_time
    }

    /// The prompt's tokens that were computed, over the time to the first token.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        self.0.prefill_tokens_per_second()
    }

    /// The tokens after the first, over their time. Zero if there were none. The candidates of a
    /// best-of are counted together.
    pub fn decode_tokens_per_second(&self) -> f64 {
        self.0.decode_tokens_per_second()
    }

    /// The share of the clusters needed in decoding that took no read, from 0 to 1. A cluster that
    /// was read ahead is a miss. In a model with a predictor it is the share of the neurons.
    pub fn cache_hit_rate(&self) -> f64 {
        self.0.decode.hit_rate()
    }

    /// The bytes read from flash in decoding.
    pub fn decode_flash_bytes(&self) -> u64 {
        self.0.decode.flash_bytes
    }

    /// The bytes of weights that decoding computed with, counted once for each pass.
    pub fn decode_weight_bytes(&self) -> u64 {
        self.0.decode.weight_bytes
    }

    /// How many reads in decoding took longer than a [simulated](crate::EngineBuilder::simulate)
    /// device would have, because the real one was slower.
    pub fn slow_reads(&self) -> u64 {
        self.0.decode.slow_reads
    }

    /// The bytes read from flash since the engine was built, loading and earlier replies included.
    pub fn lifetime_flash_bytes(&self) -> u64 {
        self.0.lifetime.flash_bytes
    }
}
