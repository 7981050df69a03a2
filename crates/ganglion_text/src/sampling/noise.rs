//! The Gumbel-max trick: the candidate with the highest scaled logit plus noise is an exact sample
//! from the softmax.

use std::f64::consts::LN_2;

use super::{Candidate, Sampling};

/// The noise of one position.
pub(super) struct GumbelSampler {
    key: u64,
    inverse_temperature: f64,
    favourite: Candidate,
}

impl GumbelSampler {
    /// `favourite` has the highest logit, and so is on every shortlist.
    pub(super) fn new(settings: &Sampling, position: usize, favourite: Candidate) -> Self {
        Self {
            key: split_mix(split_mix(0, settings.seed), position as u64),
            inverse_temperature: f64::from(settings.temperature).recip(),
            favourite,
        }
    }

    pub(super) fn run(&self, field: impl Iterator<Item = Candidate>) -> u32 {
        let mut winner = self.favourite.token;
        let mut best = gumbel(split_mix(self.key, winner.into()));
        for Candidate { token, logit } in field {
            let handicap = f64::from(logit - self.favourite.logit) * self.inverse_temperature;
            let bits = split_mix(self.key, token.into());
            // -ln(-ln u) <= -ln(1 - u), which the leading ones of u bound without a logarithm.
            if handicap + f64::from(bits.leading_ones() + 1) * LN_2 < best {
                continue;
            }
            let score = handicap + gumbel(bits);
            if score > best {
                (winner, best) = (token, score);
            }
        }
        winner
    }
}

/// The seed for candidate `index` of several replies to one prompt. Candidate 0 uses `seed` itself.
///
/// The other seeds are hashed, so that consecutive values of `seed` share no candidates. They have
/// 48 bits, so that JSON parsers that use doubles read them exactly.
pub fn candidate_seed(seed: u64, index: usize) -> u64 {
    if index == 0 { seed } else { split_mix(seed, index as u64) >> 16 }
}

/// Output number `index` of the `SplitMix64` generator that starts at `state`.
fn split_mix(state: u64, index: u64) -> u64 {
    let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

fn gumbel(bits: u64) -> f64 {
    // Strictly between 0 and 1, so that the noise is finite.
    let uniform = ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
    -(-uniform.ln()).ln()
}
