//! Products that go through a common form, so that a format needs no tiles of its own.
//!
//! A stretch of a panel is unpacked once, to a byte for each code and float scales that stay in the
//! first cache, and the tokens pass over it. Formats whose codes are alike share that pass. It is
//! the tiles' own arithmetic on the same codes and scales, so it gives their bits.

use std::{marker::PhantomData, mem::offset_of};

use bytemuck::{Pod, Zeroable, bytes_of, cast};

use super::{
    Operands, PREFETCH_DISTANCE, Tile,
    blocks::{Blocks, Spans},
    load, prefetch,
    quantized::Span,
    store,
};
use crate::{
    Format, InputBlock, Kernels, PANEL_ROWS,
    simd::{Kernel, Simd, unit},
};

/// The number of spans that are unpacked at a time: a whole number of blocks, in 12 KiB.
const STRETCH: usize = 16;

/// 32 columns of a panel, as vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Stage {
    pub codes: [[u8; 64]; 8],
    pub scales: [[u8; 64]; 2],
    minima: [[u8; 64]; 2],
}

/// Reads a [`Stage`] as a block of one span.
pub(super) struct Form<const BITS: usize, const GROUPS: usize, const MINIMA: bool>;

/// Codes whose zero is in the middle of their range.
pub(super) type Centred<const BITS: usize, const GROUPS: usize> = Form<BITS, GROUPS, false>;

/// Codes that count up from a group's minimum.
pub(super) type Raised<const BITS: usize, const GROUPS: usize> = Form<BITS, GROUPS, true>;

impl<const BITS: usize, const GROUPS: usize, const MINIMA: bool> Spans
    for Form<BITS, GROUPS, MINIMA>
{
    const BITS: usize = BITS;
    const ZERO: usize = if MINIMA { 0 } else { 1 << (BITS - 1) };
    const GROUPS: usize = GROUPS;
    const MINIMA: bool = MINIMA;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, stage: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.load_ints(unit(stage, offset_of!(Stage, codes), quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(_simd: S, stage: &[u8], group: usize) -> S::Floats {
        cast(*unit::<64>(stage, offset_of!(Stage, scales), group))
    }

    #[inline(always)]
    fn minimum<S: Simd>(_simd: S, stage: &[u8], group: usize) -> Option<S::Floats> {
        Some(cast(*unit::<64>(stage, offset_of!(Stage, minima), group))).filter(|_| MINIMA)
    }
}

/// A format that can be staged.
pub(super) trait Unpack {
    const FORMAT: Format;

    /// Writes the spans of a panel's `block` in the form `F`, which must be able to hold them.
    fn unpack<S: Simd, F: Spans>(simd: S, block: &[u8], stages: &mut [Stage]);
}

/// Prefetches the share of the stream that goes with one of the `spans` of a `block`.
#[inline(always)]
pub(super) fn prefetch_span<S: Simd>(simd: S, block: &[u8], span: usize, spans: usize) {
    let share = block.len() / spans;
    prefetch::<S, 1>(simd, block.as_ptr().wrapping_add(PREFETCH_DISTANCE + span * share), share);
}

impl<B: Blocks> Unpack for B {
    const FORMAT: Format = <B as Blocks>::FORMAT;

    #[inline(always)]
    fn unpack<S: Simd, F: Spans>(simd: S, block: &[u8], stages: &mut [Stage]) {
        const {
            assert!(B::BITS <= F::BITS && B::ZERO == F::ZERO);
            assert!(B::GROUPS == F::GROUPS && B::MINIMA == F::MINIMA);
        };
        for span in 0..stages.len() {
            prefetch_span(simd, block, span, stages.len());
            let stage = &mut stages[span];
            let mut copy = {
                #[inline(always)]
                |quad: usize| {
                    stage.codes[quad] = cast(B::codes(simd, block, span, quad));
                    stage.codes[quad + 4] = cast(B::codes(simd, block, span, quad + 4));
                }
            };
            // Written out, because a loop that stayed a loop would shift by a variable.
            copy(0);
            copy(1);
            copy(2);
            copy(3);
            for group in 0..B::GROUPS {
                stage.scales[group] = cast(B::scale(simd, block, span * B::GROUPS + group));
                if let Some(minimum) = B::minimum(simd, block, span * B::GROUPS + group) {
                    stage.minima[group] = cast(minimum);
                }
            }
        }
    }
}

impl Kernels {
    /// For a format whose only tile is that of one token, which has nothing to gain from staging.
    pub(super) fn single_or_staged<B: Blocks, F: Spans>(self, operands: &mut Operands) {
        if operands.out.rows() != 1 {
            return self.staged::<B, F>(operands);
        }
        for panel in 0..operands.out.cols().div_ceil(PANEL_ROWS) {
            self.run(Tile::<B, 1, 1> { operands, at: (panel, 0), weights: PhantomData });
        }
    }

    /// For a format without tiles.
    pub(super) fn staged<U: Unpack, F: Spans>(self, operands: &mut Operands) {
        let mut buffer = [Stage::zeroed(); STRETCH];
        let count = InputBlock::count(operands.inputs.cols());
        for panel in 0..operands.out.cols().div_ceil(PANEL_ROWS) {
            let bytes = &operands.bytes[panel * operands.size..][..operands.size];
            let stretches = bytes.chunks(U::FORMAT.panel_bytes(STRETCH * InputBlock::LEN));
            for (first, bytes) in (0..count).step_by(STRETCH).zip(stretches) {
                let stages = &mut buffer[..STRETCH.min(count - first)];
                self.run(Unpacking::<U, F> { bytes, stages, formats: PhantomData });
                self.run(Pass::<F> { operands, stages, panel, first, form: PhantomData });
            }
        }
    }
}

struct Unpacking<'a, U, F> {
    bytes: &'a [u8],
    stages: &'a mut [Stage],
    formats: PhantomData<(U, F)>,
}

impl<U: Unpack, F: Spans> Kernel for Unpacking<'_, U, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let size = const { U::FORMAT.block_bytes() * PANEL_ROWS };
        let spans = const { U::FORMAT.block_len() / InputBlock::LEN };
        for (index, block) in self.bytes.chunks_exact(size).enumerate() {
            U::unpack::<S, F>(simd, &block[..size], &mut self.stages[index * spans..][..spans]);
        }
    }
}

/// Adds `stages`, which start at the `first` span of `panel`, to the outputs of every token.
struct Pass<'r, 'a, 'b, F> {
    operands: &'r mut Operands<'a, 'b>,
    stages: &'r [Stage],
    panel: usize,
    first: usize,
    form: PhantomData<F>,
}

impl<F: Spans> Kernel for Pass<'_, '_, '_, F> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        // One wide tile for each instruction set, and single tokens for what it leaves.
        let done = if const { S::TOKENS >= 4 } {
            self.tiles::<S, 4>(simd, 0)
        } else if const { S::TOKENS == 3 } {
            self.tiles::<S, 3>(simd, 0)
        } else if const { S::TOKENS == 2 } {
            self.tiles::<S, 2>(simd, 0)
        } else {
            0
        };
        self.tiles::<S, 1>(simd, done);
    }
}

impl<F: Spans> Pass<'_, '_, '_, F> {
    /// Computes as many whole tiles as there are from `token` on, and returns the token after them.
    #[inline(always)]
    fn tiles<S: Simd, const T: usize>(&mut self, simd: S, mut token: usize) -> usize {
        let (Operands { inputs, out, .. }, stages) = (&mut *self.operands, self.stages);
        let (first, column) = (self.first, self.panel * PANEL_ROWS);
        while token + T <= out.rows() {
            let mut rows: [&[InputBlock]; T] = [&[]; T];
            let mut totals = [[simd.splat(0.0)]; T];
            for t in 0..T {
                rows[t] = &inputs.blocks(token + t)[first..][..stages.len()];
                if first > 0 {
                    totals[t] = [simd.load(&load(&out.row(token + t)[column..]))];
                }
            }
            for index in 0..stages.len() {
                let mut x = [&rows[0][index]; T];
                for t in 1..T {
                    x[t] = &rows[t][index];
                }
                Span { simd, blocks: [bytes_of(&stages[index])], x, span: 0 }.add::<F>(&mut totals);
            }
            for t in 0..T {
                store(simd.store(totals[t][0]), &mut out.row(token + t)[column..]);
            }
            token += T;
        }
        token
    }
}
