//! Passes over the whole vocabulary. Each keeps an array of independent accumulators and has no
//! branch in its inner loop, which is what the compiler needs to vectorise it on any target.

use std::f32::consts::LOG2_E;

use super::{Candidate, SamplingError, candidates};

const LANES: usize = 16;
/// Only the block that holds the maximum is searched for its index.
const BLOCK: usize = 1024;

/// The highest logit, with the lowest id among equals.
pub(super) fn argmax(logits: &[f32]) -> Result<Candidate, SamplingError> {
    let (mut max, mut start) = (f32::NEG_INFINITY, logits.len());
    for (index, block) in logits.chunks(BLOCK).enumerate() {
        let (block_max, sum) = max_and_sum(block);
        if (sum.is_nan() || block_max == f32::INFINITY)
            && let Some(Candidate { token, logit }) = candidates(block, index * BLOCK)
                .find(|candidate| candidate.logit.is_nan() || candidate.logit == f32::INFINITY)
        {
            return Err(SamplingError::InvalidLogit { token, value: logit });
        }
        if block_max > max {
            (max, start) = (block_max, index * BLOCK);
        }
    }
    candidates(&logits[start..], start)
        .find(|candidate| candidate.logit == max)
        .ok_or(SamplingError::NoCandidate)
}

/// The sum is there to carry a NaN, which the maximum drops.
fn max_and_sum(block: &[f32]) -> (f32, f32) {
    let (rows, tail) = block.as_chunks::<LANES>();
    let mut max = [f32::NEG_INFINITY; LANES];
    let mut sum = [0.0; LANES];
    for row in rows {
        for lane in 0..LANES {
            max[lane] = greater(max[lane], row[lane]);
            sum[lane] += row[lane];
        }
    }
    let max = max.iter().chain(tail).copied().fold(f32::NEG_INFINITY, greater);
    (max, sum.iter().chain(tail).sum())
}

/// One instruction on x86, where `f32::max` is three.
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// The softmax denominator, in units of the likeliest token, whose logit is `max`.
pub(super) fn mass(logits: &[f32], max: f32, temperature: f32) -> f32 {
    let scale = LOG2_E / temperature;
    let weight = |logit: f32| exp2((logit - max) * scale);
    let (rows, tail) = logits.as_chunks::<LANES>();
    let mut sum = [0.0; LANES];
    for row in rows {
        for lane in 0..LANES {
            sum[lane] += weight(row[lane]);
        }
    }
    sum.into_iter().chain(tail.iter().copied().map(weight)).sum()
}

/// 2^x for x <= 0, to four parts in a million. Below 2^-100 it stays there.
fn exp2(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.0;
    /// ln(2)^n / n!, from n = 5 down.
    const TAYLOR: [f32; 5] =
        [0.001_333_355_8, 0.009_618_129, 0.055_504_11, 0.240_226_5, 1.0 / LOG2_E];
    let x = greater(x, -100.0);
    let rounded = x + ROUND;
    let fraction = x - (rounded - ROUND);
    let power = 1.0 + TAYLOR.iter().fold(0.0, |sum, term| (sum + term) * fraction);
    f32::from_bits(power.to_bits().wrapping_add(rounded.to_bits() << 23))
}
