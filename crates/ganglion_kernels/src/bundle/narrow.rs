//! Sums of quantized groups in 32 bits, left in the lanes' own order.
//!
//! No code is ever masked out of its word. With codes of `b` bits and a multiplier `m`, running sum
//! `k` takes `m × (word >> kb)`, which is code `k`'s term plus 2ᵇ times what sum `k + 1` takes. One
//! subtraction at the end parts them. All of it wraps, which is harmless while the true sums fit.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast};

use super::{PASS, ahead::RowPrefetcher};
use crate::{
    InputBlock,
    elementwise::UNIT,
    matmul::blocks::Blocks,
    simd::{Kernel, LANES, Simd},
};

/// An upper bound on the rounding error of [`NarrowSums::bounds`] in one pass: at most 8 for each
/// addition below 2²⁸, and 0.5 for each multiplier.
const SLACK: f32 = 16.0 * PASS as f32;

/// The sums of one group's 512 columns.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct NarrowSums {
    /// For each unit of codes, and each code of a word from the lowest.
    running: [[i32; LANES]; InputBlock::LEN],
    /// The sum of the multipliers, which takes out the codes' zero.
    multipliers: [i32; LANES],
    /// An upper bound on the sum of the multipliers' magnitudes.
    bounds: [f32; LANES],
}

/// Adds the group `at` an offset in up to [`PASS`] rows. If the sums might overflow, or a
/// multiplier is NaN, it adds nothing and returns false.
pub(super) struct Add<'a, 'b, B> {
    rows: &'a [&'a [u8]],
    factors: &'a [f32],
    at: usize,
    sums: &'a mut NarrowSums,
    ahead: &'a mut RowPrefetcher<'b>,
    blocks: PhantomData<B>,
}

impl<'a, 'b, B> Add<'a, 'b, B> {
    #[inline(always)]
    pub(super) fn new(
        rows: &'a [&'a [u8]],
        factors: &'a [f32],
        at: usize,
        sums: &'a mut NarrowSums,
        ahead: &'a mut RowPrefetcher<'b>,
    ) -> Self {
        Self { rows, factors, at, sums, ahead, blocks: PhantomData }
    }
}

impl<B: Blocks> Kernel for Add<'_, '_, B> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> bool {
        let Self { rows, factors, at, sums, ahead, .. } = self;
        let size = B::FORMAT.group_bytes();
        let mut terms: [Term<S>; PASS] = [(simd.splat_int(0), &[[0; _]; _]); PASS];
        let terms = &mut terms[..rows.len()];
        let (one, mut total) = (simd.splat(1.0), cast(sums.multipliers));
        let mut bounds = simd.mul_add(simd.splat(SLACK), one, simd.load(&sums.bounds));
        for ((term, row), factor) in terms.iter_mut().zip(rows).zip(factors) {
            let group = &row[at..][..size];
            let exact = simd.mul(B::scale(simd, group, 0), simd.splat(factor / UNIT as f32));
            bounds = simd.mul_add(simd.reinterpret(simd.and(cast(exact), i32::MAX)), one, bounds);
            *term = (simd.round(exact), units(group, 0));
            total = simd.add_ints(total, term.0);
        }
        // Code 0 is the furthest from the zero point, so it bounds every term.
        let (bounds, limit) = (simd.store(bounds), ((1 << 31) / B::ZERO) as f32);
        if !bounds.iter().fold(true, |fits, &bound| fits & (bound < limit)) {
            ahead.advance(simd, size);
            return false;
        }
        (sums.bounds, sums.multipliers) = (bounds, cast(total));

        let per_word = 32 / B::BITS;
        for (unit, running) in sums.running.chunks_exact_mut(per_word).enumerate() {
            // A little at a time, so that memory is busy throughout.
            ahead.advance(simd, size / B::BITS);
            if unit == 4 {
                for (term, row) in terms.iter_mut().zip(rows) {
                    term.1 = units(&row[at..], 1);
                }
            }
            add_four::<S, B>(simd, terms, unit % 4, 0, running);
            if per_word == 8 {
                add_four::<S, B>(simd, terms, unit % 4, 4, running);
            }
        }
        true
    }
}

/// A group's multipliers, and four of its units. Their fixed number spares the loop a check.
type Term<'a, S> = (<S as Simd>::Ints, &'a [[u8; 4 * LANES]; 4]);

/// The first four units of a group's codes, or the `index`th four.
#[inline(always)]
fn units(group: &[u8], index: usize) -> &[[u8; 4 * LANES]; 4] {
    &group[2 * LANES..].as_chunks().0.as_chunks().0[index]
}

/// Adds to four of a unit's running sums from the `first`, which is all that the registers hold.
#[inline(always)]
fn add_four<S: Simd, B: Blocks>(
    simd: S,
    terms: &[Term<S>],
    unit: usize,
    first: usize,
    running: &mut [[i32; LANES]],
) {
    let running = &mut running.as_chunks_mut::<4>().0[first / 4];
    let mut sums: [S::Ints; 4] = cast(*running);
    for &(multipliers, units) in terms {
        let words = simd.load_ints(&units[unit]);
        for k in 0..4 {
            let codes = simd.shift_right(words, (first + k) * B::BITS);
            sums[k] = simd.mul_add_ints(codes, multipliers, sums[k]);
        }
    }
    *running = cast(sums);
}

/// Adds the sums to as many whole blocks as there are, in natural order, and clears them.
pub(super) struct Drain<'a, B>(pub &'a mut NarrowSums, pub &'a mut [i64], pub PhantomData<B>);

impl<B: Blocks> Kernel for Drain<'_, B> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(sums, out, _) = self;
        let (per_word, none) = (32 / B::BITS, simd.splat_int(0));
        let zeros =
            simd.mul_add_ints(cast(sums.multipliers), simd.splat_int(-(B::ZERO as i32)), none);
        // In place, each unit's running sums become its quads, with a lane's four side by side.
        for running in sums.running.chunks_exact_mut(per_word) {
            let mut quads = [[none; 4]; 2];
            for k in 0..per_word {
                let higher = if k + 1 < per_word { cast(running[k + 1]) } else { none };
                let all = simd.add_ints(cast(running[k]), zeros);
                let (byte, nibble) = (k * B::BITS / 8, k * B::BITS % 8 / 4);
                quads[nibble][byte] = simd.mul_add_ints(higher, simd.splat_int(-1 << B::BITS), all);
            }
            for (running, quad) in running.as_chunks_mut::<4>().0.iter_mut().zip(quads) {
                *running = cast(simd.transpose(quad));
            }
        }

        let blocks = out.as_chunks_mut::<4>().0.as_chunks_mut::<8>().0;
        for (lane, block) in (0..LANES).zip(blocks) {
            for (quad, out) in block.iter_mut().enumerate() {
                // With nibbles, the last four quads are the high halves of the first four's bytes.
                let vector =
                    &sums.running[quad % B::BITS * per_word + quad / B::BITS * 4 + lane % 4];
                let four = vector.as_chunks::<4>().0[lane / 4];
                for (out, sum) in out.iter_mut().zip(four) {
                    *out = out.wrapping_add(sum.into());
                }
            }
        }
        *sums = NarrowSums::zeroed();
    }
}
