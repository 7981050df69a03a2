//! Quantized panels times 8-bit activations.
//!
//! Each group of weights is summed exactly in integers, then scaled and added to a float with one
//! fused operation. Only the order of the groups matters to the result, and it is the row's own.

use super::{
    blocks::{Blocks, Spans},
    tile::{Weights, prefetch},
};
use crate::{
    InputBlock, Inputs, PANEL_ROWS,
    simd::{Dot, Simd},
};

impl<B: Blocks> Weights for B {
    const FLOAT: bool = false;

    #[inline(always)]
    fn product<S: Simd, const P: usize, const T: usize>(
        simd: S,
        panels: [&[u8]; P],
        inputs: &Inputs,
        first: usize,
        mut ahead: *const u8,
    ) -> [[S::Floats; P]; T] {
        let size = const { B::FORMAT.block_bytes() * PANEL_ROWS };
        let spans = const { B::FORMAT.block_len() / InputBlock::LEN };
        let count = inputs.cols() / B::FORMAT.block_len();
        let mut rows: [&[InputBlock]; T] = [&[]; T];
        for (t, row) in rows.iter_mut().enumerate() {
            *row = &inputs.blocks(first + t)[..count * spans];
        }

        let mut totals = [[simd.splat(0.0); P]; T];
        for index in 0..count {
            let mut blocks = panels;
            for block in &mut blocks {
                *block = &block[index * size..][..size];
            }
            for span in 0..spans {
                ahead = prefetch::<S, T>(simd, ahead, P * size / spans);
                let mut x = [&rows[0][index * spans + span]; T];
                for t in 1..T {
                    x[t] = &rows[t][index * spans + span];
                }
                Span::<S, P, T> { simd, blocks, x, span }.add::<B>(&mut totals);
            }
        }
        totals
    }
}

/// 32 columns of `P` panels and `T` tokens.
pub(super) struct Span<'a, S, const P: usize, const T: usize> {
    pub simd: S,
    pub blocks: [&'a [u8]; P],
    pub x: [&'a InputBlock; T],
    pub span: usize,
}

impl<S: Simd, const P: usize, const T: usize> Span<'_, S, P, T> {
    const NARROW: bool = matches!(S::DOT, Dot::Narrow);

    #[inline(always)]
    pub fn add<B: Spans>(&self, totals: &mut [[S::Floats; P]; T]) {
        self.add_group::<B>(0, totals);
        if const { B::GROUPS == 2 } {
            self.simd.register_barrier(totals.as_flattened_mut());
            self.add_group::<B>(1, totals);
        }
        if const { B::MINIMA } {
            for group in 0..B::GROUPS {
                self.subtract_minima::<B>(group, totals);
            }
        }
    }

    /// Whether codes are too large to be read as signed, and so have their zero taken out first.
    #[inline(always)]
    fn recentres<B: Spans>() -> bool {
        S::DOT == Dot::Signed && B::BITS == 8
    }

    #[inline(always)]
    fn add_group<B: Spans>(&self, group: usize, totals: &mut [[S::Floats; P]; T]) {
        let simd = self.simd;
        // Starting from `-zero * Σ x` takes the format's zero out of every code at once.
        let mut sums = [[simd.splat_int(0); P]; T];
        if B::ZERO > 0 && !Self::recentres::<B>() {
            for (sums, x) in sums.iter_mut().zip(self.x) {
                let offset =
                    simd.splat_int(if B::GROUPS == 1 { x.offset } else { x.half_offsets[group] });
                *sums = [simd.shift_left(offset, (B::ZERO / 8).ilog2() as usize); P];
            }
        }
        self.add_codes::<B>(group, 0, &mut sums);
        if const { Self::NARROW && B::BITS == 8 } {
            self.add_codes::<B>(group, 1, &mut sums);
        }

        for p in 0..P {
            let scale = B::scale(simd, self.blocks[p], self.span * B::GROUPS + group);
            for t in 0..T {
                let scale = simd.mul(scale, simd.splat(self.x[t].scale));
                totals[t][p] = simd.mul_add(simd.convert(sums[t][p]), scale, totals[t][p]);
            }
        }
    }

    /// Adds a group's codes times its activations to `sums`.
    #[inline(always)]
    fn add_codes<B: Spans>(&self, group: usize, nibble: usize, sums: &mut [[S::Ints; P]; T]) {
        // Written out, because a loop that stayed a loop would shift by a variable.
        let mut partial = if Self::NARROW { [[self.simd.splat_int(0); P]; T] } else { *sums };
        let first = group * 8 / B::GROUPS;
        self.add_quad::<B>(first, nibble, &mut partial, sums);
        self.add_quad::<B>(first + 1, nibble, &mut partial, sums);
        self.add_quad::<B>(first + 2, nibble, &mut partial, sums);
        self.add_quad::<B>(first + 3, nibble, &mut partial, sums);
        if const { B::GROUPS == 1 } {
            if T > 1 {
                self.simd.register_barrier(&mut []);
            }
            self.add_quad::<B>(4, nibble, &mut partial, sums);
            self.add_quad::<B>(5, nibble, &mut partial, sums);
            self.add_quad::<B>(6, nibble, &mut partial, sums);
            self.add_quad::<B>(7, nibble, &mut partial, sums);
        }
        if !Self::NARROW {
            *sums = partial;
        }
    }

    /// Adds one quad to `partial`, and moves that to `sums` when it has no room for another.
    ///
    /// Sixteen bits hold eight quads of 4-bit codes, and half as many for each bit more. They
    /// cannot hold one quad of 8-bit codes, which therefore go a `nibble` at a time.
    #[inline(always)]
    fn add_quad<B: Spans>(
        &self,
        quad: usize,
        nibble: usize,
        partial: &mut [[S::Ints; P]; T],
        sums: &mut [[S::Ints; P]; T],
    ) {
        let simd = self.simd;
        let split = Self::NARROW && B::BITS == 8;
        for p in 0..P {
            let codes = if const { Self::NARROW && B::BITS == 8 } {
                B::half_codes(simd, self.blocks[p], self.span, quad, nibble)
            } else {
                let codes = B::codes(simd, self.blocks[p], self.span, quad);
                if Self::recentres::<B>() {
                    simd.subtract_bytes(codes, B::ZERO as u8)
                } else {
                    codes
                }
            };
            for t in 0..T {
                partial[t][p] = simd.dot(partial[t][p], codes, &self.x[t].quads, quad);
            }
        }
        let room = if split { 8 } else { (128_usize >> B::BITS).clamp(1, 8 / B::GROUPS) };
        if Self::NARROW && (quad + 1).is_multiple_of(room) {
            for t in 0..T {
                for p in 0..P {
                    let wide = simd.shift_left(simd.widen(partial[t][p]), 4 * nibble);
                    sums[t][p] = simd.add_ints(sums[t][p], wide);
                    partial[t][p] = simd.splat_int(0);
                }
            }
        }
    }

    #[inline(always)]
    fn subtract_minima<B: Spans>(&self, group: usize, totals: &mut [[S::Floats; P]; T]) {
        let simd = self.simd;
        for p in 0..P {
            if let Some(minimum) = B::minimum(simd, self.blocks[p], self.span * B::GROUPS + group) {
                for t in 0..T {
                    let sum = simd.splat(self.x[t].negated_sum_of(group, B::GROUPS));
                    totals[t][p] = simd.mul_add(minimum, sum, totals[t][p]);
                }
            }
        }
    }
}
