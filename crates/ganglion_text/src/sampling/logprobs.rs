//! Log-probabilities of a generated token and of its likeliest alternatives.

use super::{Candidate, scan, shortlist::Shortlist};

/// Natural-log probabilities at one position, computed from the raw logits before any penalty,
/// bias, grammar, temperature or truncation.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the generated token.
    pub chosen: f32,
    /// The likeliest tokens and their log-probabilities, in descending order. The generated token
    /// may not be among them.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The maximum number of entries that can be requested for [`top`](Self::top).
    pub const MAX_TOP: usize = 20;

    /// Computes the log-probabilities of `token` and of the `top` likeliest ids below `vocab_len`.
    /// If the logits are invalid, `chosen` is negative infinity and `top` is empty.
    #[doc(hidden)]
    pub fn of(logits: &[f32], vocab_len: usize, token: u32, top: usize) -> Self {
        let (Ok(best), Some(&logit)) = (scan::argmax(logits), logits.get(token as usize)) else {
            return Self { chosen: f32::NEG_INFINITY, top: Vec::new() };
        };
        let log_mass = scan::mass(logits, best.logit, 1.0).ln();
        let log_probability = |logit: f32| logit - best.logit - log_mass;
        let mut shortlist = Shortlist::default();
        let likeliest = shortlist.likeliest(&logits[..vocab_len.min(logits.len())], top);
        let pair = |&Candidate { token, logit }| (token, log_probability(logit));
        Self { chosen: log_probability(logit), top: likeliest.iter().map(pair).collect() }
    }
}
