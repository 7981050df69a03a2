//! Quantized panels times many tokens.
//!
//! The tile path would decode each weight again for every few tokens. Here a stretch of a few
//! panels is unpacked once, into [stages](super::stage) that stay in the L1 cache and are reused
//! for many tokens. The order of summation is the same as the tile path's, so the results are
//! identical.

use std::{marker::PhantomData, ops::Range};

use bytemuck::{Zeroable, bytes_of, cast_slice_mut};

use super::{
    Operands,
    blocks::Spans,
    paired::add_paired,
    quantized::Span,
    stage::{Stage, Staged, Unpack, Unpacking},
    tile::store,
};
use crate::{
    GridMut, InputBlock, PANEL_ROWS,
    simd::{Dot, Kernel, Simd},
};

/// The maximum number of stages unpacked at a time. They fill half of a small L1 cache.
const STAGES: usize = if cfg!(target_arch = "aarch64") { 16 } else { 32 };

/// The maximum number of tokens that share one unpacking.
const BAND: usize = 128;
/// The maximum number of [panels](Simd::BATCH_PANELS) that any instruction set takes at a time.
const MAX_PANELS: usize = if cfg!(target_arch = "x86_64") { 4 } else { 1 };

/// The number of spans in a stretch: a whole number of blocks.
const fn stretch<S: Simd>() -> usize {
    STAGES / S::BATCH_PANELS
}

/// Whether a tile prefetches at every span. A one-panel tile does not: it has too little arithmetic
/// to hide the cost, and its stretch is long enough for the hardware prefetcher.
const fn prefetches_in_step<S: Simd>() -> bool {
    S::BATCH_PANELS > 1
}

/// Returns the minimum number of tokens for which a batch is faster than tiles.
pub(super) struct Threshold;

impl Kernel for Threshold {
    type Output = usize;
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> usize {
        S::BATCH_FROM
    }
}

/// A whole product, for the format `U`, whose stages have the form `F`.
pub(super) struct Batch<'r, 'a, 'b, U, F>(pub &'r mut Operands<'a, 'b>, pub PhantomData<(U, F)>);

impl<U: Unpack, F: Staged> Kernel for Batch<'_, '_, '_, U, F> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(Operands { bytes, size, inputs, out }, _) = self;
        let mut stages = [Stage::zeroed(); STAGES];
        let mut totals = [simd.splat(0.0); BAND * MAX_PANELS];
        let count = InputBlock::count(inputs.cols());
        if count == 0 {
            (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        }
        let panel_count = out.cols().div_ceil(PANEL_ROWS);
        let offset = |span: usize| U::FORMAT.panel_bytes(span * InputBlock::LEN);
        for first_token in (0..out.rows()).step_by(BAND) {
            let tokens = first_token..out.rows().min(first_token + BAND);
            // Where tokens are processed in pairs, one that is left over is computed twice.
            let padded = tokens.len().next_multiple_of(1 + usize::from(S::PAIRS_TOKENS));
            let mut rows: [&[InputBlock]; BAND] = [&[]; BAND];
            for (token, row) in (first_token..).zip(&mut rows[..padded]) {
                *row = inputs.blocks(token.min(tokens.end - 1));
            }
            let (rows, totals) = (&rows[..padded], &mut totals[..padded * S::BATCH_PANELS]);
            for first_panel in (0..panel_count).step_by(S::BATCH_PANELS) {
                let panels = first_panel..panel_count.min(first_panel + S::BATCH_PANELS);
                for first in (0..count).step_by(stretch::<S>()) {
                    let spans = first..count.min(first + stretch::<S>());
                    let next = match spans.end < count {
                        true => panels.start * *size + offset(spans.end),
                        false => panels.end * *size,
                    };
                    let in_a_tile = if prefetches_in_step::<S>() { spans.len() } else { 1 };
                    let ahead = &mut Prefetcher::new(
                        bytes.as_ptr().wrapping_add(next),
                        (S::BATCH_PANELS, offset(stretch::<S>().min(count)), *size),
                        spans.len() * panels.len() + padded.div_ceil(S::BATCH_TOKENS) * in_a_tile,
                    );
                    for (panel, stages) in panels.clone().zip(stages.chunks_mut(stretch::<S>())) {
                        let bytes = &bytes[panel * *size..][offset(spans.start)..offset(spans.end)];
                        simd.run(Unpacking::<U, F> { bytes, stages, ahead, formats: PhantomData });
                    }
                    let (panels, totals) = (panels.clone(), cast_slice_mut(totals));
                    let out = (spans.end == count).then_some((&mut **out, first_token));
                    Pass { stages: &stages, panels, spans, rows, totals, out, ahead }
                        .run::<S, F>(simd);
                }
            }
        }
    }
}

/// Prefetches the next stretch a little at a time, so that memory is busy all through this one.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    /// The start of the present panel's part, and how far into that the next step is.
    start: *const u8,
    at: usize,
    /// The size of each panel's part, and the distance from one to the next.
    len: usize,
    stride: usize,
    step: usize,
}

impl Prefetcher {
    fn new(start: *const u8, (parts, len, stride): (usize, usize, usize), steps: usize) -> Self {
        Self { start, at: 0, len, stride, step: len.div_ceil((steps / parts).max(1)) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        let mut line = self.at;
        self.at += self.step;
        loop {
            simd.prefetch(self.start.wrapping_add(line), false);
            line += 64;
            if line >= self.at {
                break;
            }
        }
        if self.at >= self.len {
            (self.start, self.at) = (self.start.wrapping_add(self.stride), 0);
        }
    }
}

/// Adds these `spans` of some `panels`, times each of the `rows`, to the `totals`.
struct Pass<'a, 'b> {
    /// A stretch for each panel.
    stages: &'a [Stage; STAGES],
    panels: Range<usize>,
    spans: Range<usize>,
    rows: &'a [&'a [InputBlock]],
    /// `[rows][BATCH_PANELS]`. The first stretch starts from zero instead.
    totals: &'a mut [[f32; PANEL_ROWS]],
    /// Where the last stretch writes the totals instead, and the first row to write.
    out: Option<(&'a mut GridMut<'b>, usize)>,
    ahead: &'a Prefetcher,
}

struct Tiles<'a, 'b, F>(Pass<'a, 'b>, PhantomData<F>);

impl<F: Spans> Kernel for Tiles<'_, '_, F> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(mut pass, _) = self;
        // A tile that hangs over the edge computes stale stages, and its result is dropped.
        if const { S::BATCH_PANELS == 1 } {
            pass.tiles_of::<S, F, 1>(simd);
        } else if pass.panels.len() <= 2 {
            pass.tiles_of::<S, F, 2>(simd);
        } else {
            pass.tiles_of::<S, F, 4>(simd);
        }
    }
}

impl Pass<'_, '_> {
    #[inline(always)]
    fn run<S: Simd, F: Staged>(self, simd: S) {
        if const { matches!(S::STAGED_DOT, Dot::Narrow) } {
            simd.run(Tiles::<F>(self, PhantomData));
        } else if const { matches!(S::STAGED_DOT, Dot::Signed) } {
            simd.run(Tiles::<F::Signed>(self, PhantomData));
        } else {
            simd.run(Tiles::<F::Unsigned>(self, PhantomData));
        }
    }

    /// The widest tiles, and then narrower ones for what they leave.
    #[inline(always)]
    fn tiles_of<S: Simd, F: Spans, const P: usize>(&mut self, simd: S) {
        let (mut token, mut ahead) = (0, *self.ahead);
        if const { S::BATCH_TOKENS == 4 } {
            token = self.tiles::<S, F, P, 4>(simd, token, &mut ahead);
        }
        if const { S::BATCH_TOKENS == 3 } {
            token = self.tiles::<S, F, P, 3>(simd, token, &mut ahead);
        }
        if const { S::BATCH_TOKENS >= 2 } {
            token = self.tiles::<S, F, P, 2>(simd, token, &mut ahead);
        }
        if const { !S::PAIRS_TOKENS } {
            self.tiles::<S, F, P, 1>(simd, token, &mut ahead);
        }
    }

    /// Computes as many whole tiles as there are from `token` on, and returns the token after them.
    #[inline(always)]
    fn tiles<S: Simd, F: Spans, const P: usize, const T: usize>(
        &mut self,
        simd: S,
        mut token: usize,
        ahead: &mut Prefetcher,
    ) -> usize {
        let (first, count) = (self.spans.start, self.spans.len().min(stretch::<S>()));
        while let Some(own) = self.rows[token..].first_chunk::<T>() {
            // After the last tile comes the first of the next stretch.
            let (next, skip) = match self.rows[token + T..].first_chunk::<T>() {
                Some(next) => (next, first),
                None => (self.rows.first_chunk().unwrap_or(own), first + count),
            };
            let stored = &mut self.totals[token * S::BATCH_PANELS..][..T * S::BATCH_PANELS];
            let (mut rows, mut totals) = (*own, [[simd.splat(0.0); P]; T]);
            for t in 0..T {
                rows[t] = &rows[t][first..][..count];
            }
            if first > 0 {
                for t in 0..T {
                    for p in 0..P {
                        totals[t][p] = simd.load(&stored[t * S::BATCH_PANELS + p]);
                    }
                }
            }
            if const { !prefetches_in_step::<S>() } {
                ahead.advance(simd);
            }
            for index in 0..count {
                if const { prefetches_in_step::<S>() } {
                    ahead.advance(simd);
                }
                let mut x = [&rows[0][index]; T];
                let (mut stages, mut blocks) = ([&self.stages[0]; P], [&[][..]; P]);
                for t in 0..T {
                    x[t] = &rows[t][index];
                    if const { prefetches_in_step::<S>() } {
                        simd.prefetch(next[t].as_ptr().wrapping_add(skip + index).cast(), false);
                    }
                }
                for p in 0..P {
                    stages[p] = &self.stages[p * stretch::<S>() + index];
                    blocks[p] = bytes_of(stages[p]);
                }
                if const { S::PAIRS_TOKENS } {
                    add_paired::<S, F, P, T>(simd, stages, x, &mut totals);
                } else {
                    Span { simd, blocks, x, span: 0 }.add::<F>(&mut totals);
                }
            }
            if let Some((out, first_row)) = &mut self.out {
                finish(simd, totals, out, (*first_row + token, self.panels.start));
            } else {
                for t in 0..T {
                    for p in 0..P {
                        stored[t * S::BATCH_PANELS + p] = simd.store(totals[t][p]);
                    }
                }
            }
            token += T;
        }
        token
    }
}

/// Writes as much of a tile's `totals` as `out` has room for, from this `row` and `panel`.
#[inline(always)]
fn finish<S: Simd, const P: usize, const T: usize>(
    simd: S,
    mut totals: [[S::Floats; P]; T],
    out: &mut GridMut,
    (row, panel): (usize, usize),
) {
    if const { S::PAIRS_TOKENS } {
        for [a, b] in totals.as_chunks_mut().0 {
            [a[0], b[0]] = simd.unzip_tokens([a[0], b[0]]);
        }
    }
    for t in 0..T {
        if row + t < out.rows() {
            let row = &mut out.row(row + t)[panel * PANEL_ROWS..];
            for p in 0..P {
                store(simd.store(totals[t][p]), row.get_mut(p * PANEL_ROWS..).unwrap_or_default());
            }
        }
    }
}
