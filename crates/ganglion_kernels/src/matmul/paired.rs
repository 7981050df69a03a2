//! A span of a [batch](super::batch), where an instruction multiplies two tokens at once.
//!
//! Its operands and results are interleaved by [`Simd::zip_tokens`]: the codes two quads at a time, and
//! the totals two tokens at a time.

use bytemuck::cast;

use super::{blocks::Spans, stage::Stage};
use crate::{InputBlock, simd::Simd};

/// As [`Span::add`](super::quantized::Span::add), for `stages` and an even number of tokens.
#[inline(always)]
pub(super) fn add_paired<S: Simd, F: Spans, const P: usize, const T: usize>(
    simd: S,
    stages: [&Stage; P],
    x: [&InputBlock; T],
    totals: &mut [[S::Floats; P]; T],
) {
    for p in 0..P {
        for (x, [a, b]) in x.as_chunks().0.iter().zip(totals.as_chunks_mut().0) {
            let mut pair = [a[p], b[p]];
            add_pair::<S, F>(simd, stages[p], *x, &mut pair);
            [a[p], b[p]] = pair;
        }
    }
}

#[inline(always)]
fn add_pair<S: Simd, F: Spans>(
    simd: S,
    stage: &Stage,
    x: [&InputBlock; 2],
    totals: &mut [S::Floats; 2],
) {
    let add = {
        #[inline(always)]
        |sums, octet: usize| {
            let codes = cast(stage.codes.as_chunks::<2>().0[octet]);
            simd.dot_two(sums, codes, [&x[0].quads, &x[1].quads], 2 * octet)
        }
    };
    let input_scales = simd.zip_tokens([simd.splat(x[0].scale), simd.splat(x[1].scale)]);
    let mut add_group = {
        #[inline(always)]
        |group: usize| {
            let mut sums = add(add([simd.splat_int(0); 2], 2 * group), 2 * group + 1);
            if const { F::GROUPS == 1 } {
                sums = add(add(sums, 2), 3);
            }
            for t in 0..2 {
                let scale = simd.mul(cast(stage.scales[group][t]), input_scales[t]);
                totals[t] = simd.mul_add(simd.convert(sums[t]), scale, totals[t]);
            }
            if const { F::GROUPS == 2 } {
                simd.register_barrier(totals);
            }
        }
    };
    // Written out, because a loop that stayed a loop would keep the totals in memory.
    add_group(0);
    if const { F::GROUPS == 2 } {
        add_group(1);
    }
    for group in 0..if F::MINIMA { F::GROUPS } else { 0 } {
        let sum = |t: usize| simd.splat(x[t].negated_sum_of(group, F::GROUPS));
        let sums = simd.zip_tokens([sum(0), sum(1)]);
        for t in 0..2 {
            totals[t] = simd.mul_add(cast(stage.minima[group][t]), sums[t], totals[t]);
        }
    }
}
