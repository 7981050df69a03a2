//! The gated delta rule.
//!
//! A head's state is a matrix with one column per value dimension, and the columns are independent.
//! Each lane therefore takes one column through the positions in order, so the result is
//! bit-identical however a sequence is split into calls.

use std::ops::Range;

use crate::{
    Convolution, GridMut, Kernels, MAX_HEAD_DIM,
    activation::{gated, softplus},
    math::exp,
    simd::{Kernel, LANES, Simd},
};

/// Added to the squared length of a query or a key when normalising it.
const LENGTH_EPSILON: f32 = 1e-6;

/// One value head of the gated delta rule.
#[derive(Clone, Copy)]
pub struct DeltaHead<'a> {
    /// The convolution that produces the queries, keys and values. Its input rows also hold the
    /// write and decay gates.
    pub convolution: Convolution<'a>,
    /// The width of a query or a key.
    pub key_dim: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// The first channel of its query.
    pub query: usize,
    /// The first channel of its key.
    pub key: usize,
    /// The first channel of its value.
    pub value: usize,
    /// The input column of the write gate, whose sigmoid is how strongly a position updates the
    /// state.
    pub write: usize,
    /// The input column of the decay gate `x`. Each position multiplies the state by
    /// `exp(decay_scale * softplus(x + decay_bias))`.
    pub decay: usize,
    /// The bias in the formula for [`Self::decay`].
    pub decay_bias: f32,
    /// The scale in the formula for [`Self::decay`].
    pub decay_scale: f32,
}

impl DeltaHead<'_> {
    /// How many positions are applied to a strip of the state while it is in the L1 cache. It is
    /// also the maximum number of positions that a call can compute without updating the state.
    pub const BLOCK: usize = 16;
    /// The number of floats of scratch that [`Kernels::delta_rule`] needs.
    pub const SCRATCH: usize = (3 * Self::BLOCK + LANES) * MAX_HEAD_DIM;

    /// The number of floats in a head's state: `[strips][key_dim][16]`, in strips of 16 columns.
    pub const fn state_len(key_dim: usize, value_dim: usize) -> usize {
        key_dim * value_dim.next_multiple_of(LANES)
    }

    /// Prefetches sixteen channels of a position's query, key and value, from the `first` of each.
    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, position: usize, first: usize) {
        let row = self.convolution.own(position).as_ptr();
        let gates = if first == 0 { self.write } else { self.decay };
        for channel in [self.query + first, self.key + first, self.value + first, gates] {
            simd.prefetch(row.wrapping_add(channel).cast(), false);
        }
    }
}

impl Kernels {
    /// Runs a head over `positions`, and writes the outputs of the last `out.rows()` of them to
    /// `out`.
    ///
    /// On entry, `state` is the state before the first position. On return it is the state before
    /// position `folded`: later positions are computed but do not update it.
    ///
    /// # Panics
    ///
    /// If `folded` is more than [`DeltaHead::BLOCK`] from the end of `positions`, or before them.
    pub fn delta_rule(
        self,
        head: DeltaHead,
        positions: Range<usize>,
        folded: usize,
        state: &mut [f32],
        out: &mut GridMut,
        scratch: &mut [f32],
    ) {
        let Range { start, end } = positions;
        assert!((start..=end).contains(&folded) && end - folded <= DeltaHead::BLOCK);
        let kept = (start..folded).step_by(DeltaHead::BLOCK);
        let kept = kept.map(|first| (first..folded.min(first + DeltaHead::BLOCK), true));
        let first_output = end - out.rows();
        for (positions, is_kept) in kept.chain([(folded..end, false)]) {
            self.run(Block {
                kernels: self,
                head,
                later: positions.end..end,
                positions,
                is_kept,
                state,
                out,
                first_output,
                scratch,
            });
        }
    }
}

struct Block<'a, 'b, 'c> {
    kernels: Kernels,
    head: DeltaHead<'a>,
    positions: Range<usize>,
    /// The positions that remain in the call after this block.
    later: Range<usize>,
    /// Whether the positions change the state.
    is_kept: bool,
    state: &'c mut [f32],
    out: &'c mut GridMut<'b>,
    /// The position of the first row of `out`.
    first_output: usize,
    scratch: &'c mut [f32],
}

/// A position's scalar inputs.
#[derive(Clone, Copy, Default)]
struct Gates {
    decay: f32,
    write: f32,
    /// The product of its query and its key.
    overlap: f32,
}

type Strip = [[f32; LANES]];

impl Kernel for Block<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { kernels, head, positions, later, is_kept, state, out, first_output, scratch } =
            self;
        let (dim, count) = (head.key_dim, positions.len());
        let width = 2 * dim + head.value_dim.next_multiple_of(LANES);
        let (copy, rows) = scratch.split_at_mut(dim * LANES);
        let (copy, rows) = (copy.as_chunks_mut().0, &mut rows[..count * width]);
        let mut gates = [Gates::default(); DeltaHead::BLOCK];
        for ((position, row), gates) in
            positions.clone().zip(rows.chunks_mut(width)).zip(&mut gates)
        {
            *gates = prepare(kernels, head, position, position >= first_output, row);
        }

        for (mut strip, first) in state.as_chunks_mut().0.chunks_mut(dim).zip((0..).step_by(LANES))
        {
            let next = strip.as_ptr_range().end;
            // The last position reads the state without having to write it.
            if !is_kept && count > 1 {
                copy.copy_from_slice(strip);
                strip = &mut *copy;
            }
            // Each position's write waits for the next one's pass over the strip.
            let mut pending = None;
            for (index, row) in rows.chunks(width).enumerate() {
                if later.contains(&(later.start + index)) {
                    head.prefetch(simd, later.start + index, first);
                }
                let Gates { decay, write, overlap } = gates[index];
                let (query, key, value) =
                    (&row[..dim], &row[dim..2 * dim], &row[2 * dim + first..]);
                let [mut read, mut change] = match pending {
                    Some(write) => recall(simd, strip, [query, key], Write::apply(write, simd)),
                    None => recall(simd, strip, [query, key], fetching(simd, next)),
                };
                for ((read, change), value) in read.iter_mut().zip(&mut change).zip(value) {
                    *change = (value - *change * decay) * write;
                    *read = *read * decay + *change * overlap;
                }
                pending = Some(Write { decay, key, change });
                if let Some(row) = (positions.start + index).checked_sub(first_output) {
                    let len = LANES.min(head.value_dim - first);
                    out.row(row)[first..][..len].copy_from_slice(&read[..len]);
                }
            }
            if let Some(write) = pending.filter(|_| is_kept) {
                let apply = write.apply(simd);
                for (index, line) in strip.iter_mut().enumerate() {
                    apply(index, line);
                }
            }
        }
    }
}

/// Fills `row` with a position's query, key and value. The query is zero unless it `is_read`.
#[inline(always)]
fn prepare(
    kernels: Kernels,
    head: DeltaHead,
    position: usize,
    is_read: bool,
    row: &mut [f32],
) -> Gates {
    let DeltaHead { convolution, key_dim, .. } = head;
    row.fill(0.0);
    let (query, rest) = row.split_at_mut(key_dim);
    let (key, value) = rest.split_at_mut(key_dim);
    convolution.activated(position, head.value, &mut value[..head.value_dim]);
    convolution.activated(position, head.key, key);
    set_length(kernels, key, 1.0);
    if is_read {
        convolution.activated(position, head.query, query);
        set_length(kernels, query, (key_dim as f32).sqrt().recip());
    }
    let own = convolution.own(position);
    Gates {
        decay: exp(head.decay_scale * softplus(own[head.decay] + head.decay_bias)),
        write: gated(1.0, own[head.write]),
        overlap: kernels.dot(query, key),
    }
}

#[inline(always)]
fn set_length(kernels: Kernels, values: &mut [f32], length: f32) {
    let scale = length / (kernels.dot(values, values) + LENGTH_EPSILON).sqrt();
    for value in values {
        *value *= scale;
    }
}

/// Calls `visit` on each line of the strip, and returns each column's dot product with two
/// `probes`.
#[inline(always)]
fn recall<S: Simd>(
    simd: S,
    strip: &mut Strip,
    probes: [&[f32]; 2],
    visit: impl Fn(usize, &mut [f32; LANES]),
) -> [[f32; LANES]; 2] {
    // Even and odd lines are summed apart, so that a sum does not wait for the one before.
    let mut sums = [[simd.splat(0.0); 2]; 2];
    let last = strip.len() - 1;
    let (pairs, odd) = strip.as_chunks_mut::<2>();
    let factors = probes[0].as_chunks::<2>().0.iter().zip(probes[1].as_chunks::<2>().0);
    for (index, (pair, factors)) in pairs.iter_mut().zip(factors).enumerate() {
        for (half, sums) in sums.iter_mut().enumerate() {
            visit(2 * index + half, &mut pair[half]);
            let line = simd.load(&pair[half]);
            sums[0] = simd.mul_add(line, simd.splat(factors.0[half]), sums[0]);
            sums[1] = simd.mul_add(line, simd.splat(factors.1[half]), sums[1]);
        }
    }
    if let [line] = odd {
        visit(last, line);
    }
    let mut totals = [[0.0; LANES]; 2];
    for (index, (total, probe)) in totals.iter_mut().zip(probes).enumerate() {
        let mut sum = simd.mul_add(sums[0][index], simd.splat(1.0), sums[1][index]);
        if let [line] = odd {
            sum = simd.mul_add(simd.load(line), simd.splat(probe[last]), sum);
        }
        *total = simd.store(sum);
    }
    totals
}

/// A visitor that changes nothing, and prefetches the corresponding line of the `next` strip.
#[inline(always)]
fn fetching<S: Simd>(simd: S, next: *const [f32; LANES]) -> impl Fn(usize, &mut [f32; LANES]) {
    #[inline(always)]
    move |index, _| simd.prefetch(next.wrapping_add(index).cast(), false)
}

/// What a position does to a strip: it decays the columns, and adds `key` times its `change` to each.
#[derive(Clone, Copy)]
struct Write<'a> {
    decay: f32,
    key: &'a [f32],
    change: [f32; LANES],
}

impl Write<'_> {
    /// A visitor that applies this update to a line, given the line's index.
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S) -> impl Fn(usize, &mut [f32; LANES]) {
        let (decay, change) = (simd.splat(self.decay), simd.load(&self.change));
        #[inline(always)]
        move |index, line| {
            let decayed = simd.mul(simd.load(line), decay);
            *line = simd.store(simd.mul_add(simd.splat(self.key[index]), change, decayed));
        }
    }
}
