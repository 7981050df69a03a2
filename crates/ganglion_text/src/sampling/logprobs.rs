//! How likely the model itself found a token, and its rivals.

use super::{Candidate, scan, shortlist::Shortlist};

/// Natural logarithms of probabilities, by the model's own logits: before any penalty, bias,
/// grammar, temperature or truncation.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the token that was generated.
    pub chosen: f32,
    /// The likeliest tokens with theirs, likeliest first. They need not include the chosen one.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most that [`top`](Self::top) can be asked to hold.
    pub const MAX_TOP: usize = 20;

    /// Those of `token`, and of the `top` likeliest ids below `vocab_len`. They are negative
    /// infinity, and none, if the logits are invalid.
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
