//! Mamba-2's selective scan.
//!
//! As in the delta rule, each lane takes one column of a head's state through the positions in
//! order. A line of the state stays in a register for a few positions, which does not affect the
//! result.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

use std::{iter, ops::Range};

use crate::{
    Convolution, DeltaHead, GridMut, Kernels, MAX_HEAD_DIM,
    activation::softplus,
    math::exp,
    simd::{Kernel, LANES, Simd},
};

const BLOCK: usize = DeltaHead::BLOCK;

/// Consecutive Mamba-2 heads that share their `B` and `C`. With `S` as one head's state:
///
/// ```text
/// dt = softplus(step + step_bias)
/// S = S * exp(decay_scale * dt) + B ⊗ x * dt
/// out = Sᵀ C + x * skip
/// ```
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    /// The convolution that produces `x`, `B` and `C`. Its input rows also hold each head's `step`.
    pub convolution: Convolution<'a>,
    /// The width of `B` and of `C`.
    pub state_dim: usize,
    /// The width of a head's `x`.
    pub head_dim: usize,
    /// The first channel of the first head's `x`.
    pub x: usize,
    /// The first channel of `B`.
    pub b: usize,
    /// The first channel of `C`.
    pub c: usize,
    /// The input column of the first head's `step`.
    pub step: usize,
    /// The bias of the time step, for each head.
    pub step_bias: &'a [f32],
    /// Mamba's `A`, which is negative, for each head.
    pub decay_scale: &'a [f32],
    /// Mamba's `D`, the weight of the skip connection, for each head.
    pub skip: &'a [f32],
}

impl Kernels {
    /// Runs Mamba-2 heads over `positions`. The arguments are as for
    /// [`delta_rule`](Self::delta_rule), including the size of `scratch`. Each head has a state of
    /// [`DeltaHead::state_len`] floats, and its own columns of `out`.
    pub fn scan(
        self,
        scan: Scan,
        positions: Range<usize>,
        folded: usize,
        states: &mut [f32],
        out: &mut GridMut,
        scratch: &mut [f32],
    ) {
        let first_output = positions.end - out.rows();
        // The last block has all the positions that are left out of the state.
        let last = positions.end.saturating_sub(BLOCK).max(positions.start);
        assert!((last..=positions.end).contains(&folded));
        let blocks = (positions.start..last).step_by(BLOCK).map(|it| it..last.min(it + BLOCK));
        for positions in blocks.chain(iter::once(last..positions.end)) {
            let kept = positions.len().min(folded - positions.start);
            self.run(Block { scan, positions, kept, states, out, first_output, scratch });
        }
    }
}

struct Block<'a, 'b, 'c> {
    scan: Scan<'a>,
    positions: Range<usize>,
    /// How many of them change the states.
    kept: usize,
    states: &'c mut [f32],
    out: &'c mut GridMut<'b>,
    /// The position of the first row of `out`.
    first_output: usize,
    scratch: &'c mut [f32],
}

type Line = [f32; LANES];

/// One position's inputs for a strip of sixteen columns.
#[derive(Clone, Copy, Default)]
struct Input<'a> {
    b: &'a [f32],
    c: &'a [f32],
    decay: f32,
    /// `x * dt` on entry, and the position's output afterwards.
    line: Line,
}

impl Kernel for Block<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { scan, positions, kept, states, out, first_output, scratch } = self;
        let Scan { convolution, state_dim, head_dim, .. } = scan;
        let (count, width) = (positions.len(), head_dim.next_multiple_of(LANES));
        let (copy, rest) = scratch.split_at_mut(state_dim * LANES);
        let (shared, xs) = rest.split_at_mut(2 * BLOCK * MAX_HEAD_DIM);
        let (copy, xs) = (copy.as_chunks_mut().0, &mut xs[..count * width]);
        let mut inputs = [Input::default(); BLOCK];
        let rows = positions.clone().zip(shared.chunks_mut(2 * state_dim));
        for ((position, row), input) in rows.zip(&mut inputs) {
            let (b, c) = row.split_at_mut(state_dim);
            convolution.activated(position, scan.b, b);
            convolution.activated(position, scan.c, c);
            (input.b, input.c) = (b, c);
        }

        xs.fill(0.0);
        for (head, state) in states.chunks_mut(state_dim * width).enumerate() {
            let mut steps = [0.0; BLOCK];
            for ((index, position), x) in positions.clone().enumerate().zip(xs.chunks_mut(width)) {
                convolution.activated(position, scan.x + head * head_dim, &mut x[..head_dim]);
                let step = convolution.own(position)[scan.step + head];
                steps[index] = softplus(step + scan.step_bias[head]);
                inputs[index].decay = exp(scan.decay_scale[head] * steps[index]);
            }
            let strips = state.as_chunks_mut().0.chunks_mut(state_dim);
            for (strip, first) in strips.zip((0..).step_by(LANES)) {
                let x = |index: usize| &xs[index * width + first..].as_chunks::<LANES>().0[0];
                for index in 0..count {
                    let line = simd.mul(simd.load(x(index)), simd.splat(steps[index]));
                    inputs[index].line = simd.store(line);
                }
                let (folded, others) = inputs[..count].split_at_mut(kept);
                pass(simd, strip, folded);
                if !others.is_empty() {
                    copy.copy_from_slice(strip);
                    pass(simd, copy, others);
                }
                for index in first_output.saturating_sub(positions.start)..count {
                    let (skip, read) =
                        (simd.splat(scan.skip[head]), simd.load(&inputs[index].line));
                    let line = simd.store(simd.mul_add(simd.load(x(index)), skip, read));
                    let (row, len) =
                        (positions.start + index - first_output, LANES.min(head_dim - first));
                    out.row(row)[head * head_dim + first..][..len].copy_from_slice(&line[..len]);
                }
            }
        }
    }
}

/// Takes a strip through some positions, as many at a time as there are registers for.
#[inline(always)]
fn pass<S: Simd>(simd: S, strip: &mut [Line], mut inputs: &mut [Input]) {
    if const { S::QUERIES >= 8 } {
        inputs = tiles::<S, 8>(simd, strip, inputs);
    }
    let inputs = tiles::<S, 2>(simd, strip, inputs);
    tiles::<S, 1>(simd, strip, inputs);
}

/// Takes it through whole tiles of `N` positions, and returns the rest.
#[inline(always)]
fn tiles<'a, 'b, S: Simd, const N: usize>(
    simd: S,
    strip: &mut [Line],
    inputs: &'a mut [Input<'b>],
) -> &'a mut [Input<'b>] {
    let (tiles, rest) = inputs.as_chunks_mut::<N>();
    let (len, next) = (strip.len(), strip.as_ptr_range().end);
    for tile in tiles {
        let zeros = [simd.splat(0.0); N];
        let (mut changes, mut decays, mut reads) = (zeros, zeros, zeros);
        let (mut bs, mut cs) = ([&[][..]; N], [&[][..]; N]);
        for t in 0..N {
            (changes[t], decays[t]) = (simd.load(&tile[t].line), simd.splat(tile[t].decay));
            (bs[t], cs[t]) = (&tile[t].b[..len], &tile[t].c[..len]);
        }
        for index in 0..len {
            simd.prefetch(next.wrapping_add(index).cast(), false);
            let mut line = simd.load(&strip[index]);
            for t in 0..N {
                line =
                    simd.mul_add(line, decays[t], simd.mul(simd.splat(bs[t][index]), changes[t]));
                reads[t] = simd.mul_add(line, simd.splat(cs[t][index]), reads[t]);
            }
            strip[index] = simd.store(line);
        }
        for t in 0..N {
            tile[t].line = simd.store(reads[t]);
        }
    }
    rest
}
