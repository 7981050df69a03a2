//! Quantized panels times many tokens, for vectors so wide that a tile holds only a few.
//!
//! Tiles would decode each weight again for every few tokens. Here a stretch of a panel is decoded
//! once, to signed bytes and float scales that stay in the first cache, and the tokens pass over it
//! two at a time. The sums and their order are those of the tiles, and so are the bits.

use std::marker::PhantomData;

use super::{Operands, blocks::Blocks, load, prefetch, store};
use crate::{
    InputBlock, PANEL_ROWS,
    simd::{Kernel, Simd},
};

/// The number of spans that are decoded at a time: a whole number of blocks, in 14 KiB.
const STRETCH: usize = 16;

/// 32 columns of a panel, with everything woven for [`Simd::dot_two`].
#[derive(Clone, Copy)]
struct Span<S: Simd> {
    codes: [[S::Ints; 2]; 4],
    scales: [[S::Floats; 2]; 2],
    minima: [S::Floats; 2],
}

pub(super) struct Product<'r, 'a, 'b, B>(pub &'r mut Operands<'a, 'b>, pub PhantomData<B>);

impl<B: Blocks> Kernel for Product<'_, '_, '_, B> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        const { assert!(B::GROUPS == 1 || !B::MINIMA, "a span has room for one minimum") };
        let Self(operands, _) = self;
        let zeros = [simd.splat(0.0); 2];
        let empty = Span { codes: [[simd.splat_int(0); 2]; 4], scales: [zeros; 2], minima: zeros };
        let mut buffer = [empty; STRETCH];
        let count = InputBlock::count(operands.inputs.cols());
        let block_size = const { B::FORMAT.block_bytes() * PANEL_ROWS };
        let in_block = const { B::FORMAT.block_len() / InputBlock::LEN };
        for panel in 0..operands.out.cols().div_ceil(PANEL_ROWS) {
            let bytes = &operands.bytes[panel * operands.size..][..operands.size];
            let stretches = bytes.chunks(STRETCH / in_block * block_size);
            for (first, bytes) in (0..count).step_by(STRETCH).zip(stretches) {
                let spans = &mut buffer[..STRETCH.min(count - first)];
                let mut ahead = bytes.as_ptr_range().end;
                for (block, spans) in
                    bytes.chunks_exact(block_size).zip(spans.chunks_exact_mut(in_block))
                {
                    for (index, span) in spans.iter_mut().enumerate() {
                        ahead = prefetch::<S, 2>(simd, ahead, block_size / in_block);
                        span.decode::<B>(simd, block, index);
                    }
                }
                multiply::<S, B>(simd, operands, spans, panel, first);
            }
        }
    }
}

/// Adds `spans`, which start at the `first` of `panel`, to the outputs of every token.
#[inline(always)]
fn multiply<S: Simd, B: Blocks>(
    simd: S,
    Operands { inputs, out, .. }: &mut Operands,
    spans: &[Span<S>],
    panel: usize,
    first: usize,
) {
    let last = out.rows() - 1;
    // A token that is left over is computed twice.
    let two = |token: usize| [token.min(last), (token + 1).min(last)];
    let blocks = {
        #[inline(always)]
        |[a, b]: [usize; 2]| [&inputs.blocks(a)[first..], &inputs.blocks(b)[first..]]
    };
    let mut next = blocks(two(0));
    for token in (0..=last).step_by(2) {
        let (tokens, x) = (two(token), next);
        next = blocks(two(token + 2));
        let mut totals = [simd.splat(0.0); 2];
        if first > 0 {
            for t in 0..2 {
                totals[t] = simd.load(&load(&out.row(tokens[t])[panel * PANEL_ROWS..]));
            }
            totals = simd.weave(totals);
        }
        for (index, ((span, a), b)) in spans.iter().zip(x[0]).zip(x[1]).enumerate() {
            for next in next {
                simd.prefetch(next.as_ptr().wrapping_add(index).cast(), false);
            }
            span.add::<B>(simd, [a, b], &mut totals);
        }
        let totals = simd.unweave(totals);
        for t in 0..2 {
            store(simd.store(totals[t]), &mut out.row(tokens[t])[panel * PANEL_ROWS..]);
        }
    }
}

impl<S: Simd> Span<S> {
    #[inline(always)]
    fn decode<B: Blocks>(&mut self, simd: S, block: &[u8], span: usize) {
        let signed = {
            #[inline(always)]
            |quad| simd.subtract_bytes(B::codes(simd, block, span, quad), B::ZERO as u8)
        };
        // Written out, because a loop that stayed a loop would shift by a variable.
        self.codes[0] = simd.weave([signed(0), signed(1)]);
        self.codes[2] = simd.weave([signed(4), signed(5)]);
        self.codes[1] = simd.weave([signed(2), signed(3)]);
        self.codes[3] = simd.weave([signed(6), signed(7)]);
        for group in 0..B::GROUPS {
            self.scales[group] = simd.weave([B::scale(simd, block, span * B::GROUPS + group); 2]);
        }
        if let Some(minimum) = B::minimum(simd, block, span) {
            self.minima = simd.weave([minimum; 2]);
        }
    }

    #[inline(always)]
    fn add<B: Blocks>(&self, simd: S, x: [&InputBlock; 2], totals: &mut [S::Floats; 2]) {
        let (quads, zeros) = ([&x[0].quads, &x[1].quads], [simd.splat_int(0); 2]);
        let mut sums = simd.dot_two(zeros, self.codes[0], quads, 0);
        sums = simd.dot_two(sums, self.codes[1], quads, 2);
        if B::GROUPS == 2 {
            self.add_group(simd, 0, sums, x, totals);
            sums = zeros;
            simd.settle(totals);
        }
        sums = simd.dot_two(sums, self.codes[2], quads, 4);
        sums = simd.dot_two(sums, self.codes[3], quads, 6);
        self.add_group(simd, B::GROUPS - 1, sums, x, totals);
        if B::MINIMA {
            let sums = simd.weave([simd.splat(x[0].negated_sum), simd.splat(x[1].negated_sum)]);
            for t in 0..2 {
                totals[t] = simd.mul_add(self.minima[t], sums[t], totals[t]);
            }
        }
    }

    #[inline(always)]
    fn add_group(
        &self,
        simd: S,
        group: usize,
        sums: [S::Ints; 2],
        x: [&InputBlock; 2],
        totals: &mut [S::Floats; 2],
    ) {
        let inputs = simd.weave([simd.splat(x[0].scale), simd.splat(x[1].scale)]);
        for t in 0..2 {
            let scale = simd.mul(self.scales[group][t], inputs[t]);
            totals[t] = simd.mul_add(simd.convert(sums[t]), scale, totals[t]);
        }
    }
}
