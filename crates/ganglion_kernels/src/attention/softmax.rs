//! The softmax of a pass of queries, a tile of positions at a time.
//!
//! A tile's weights are relative to the highest score so far, and what came before is rescaled to
//! the same base. Each step is taken for all the queries before the next, so that one query's
//! reductions overlap another's.

use bytemuck::cast;

use super::{
    PASS,
    lines::{Factors, Sums, prepare},
    page::{LENGTH, MIN_SQUARE, PAGE_POSITIONS},
};
use crate::{
    math::{exp, exp2, max, reduce},
    simd::{LANES, Simd},
};

/// The number of pages in a tile.
pub(super) const TILE_PAGES: usize = 4;
pub(super) const TILE: usize = TILE_PAGES * PAGE_POSITIONS;

/// The scales of the keys or of the values, for each page of a tile.
pub(super) type Scales<'a, S> = &'a [[<S as Simd>::Floats; 2]];

pub(super) struct Softmax<'a> {
    /// `[pages][queries]`: a tile's products of codes, then its scores, then its weights.
    pub tile: &'a mut [Sums],
    /// Each query's sum of weights, in lanes.
    totals: &'a mut [[f32; LANES]],
    /// Each query's highest score so far, as a power of two.
    peaks: [f32; PASS],
    /// For each query, the factor that rescales its earlier sums to the latest tile's base.
    pub corrections: [f32; PASS],
    /// For each query, the scale of the codes of its latest weights.
    pub steps: [f32; PASS],
}

impl<'a> Softmax<'a> {
    pub fn new(tile: &'a mut [Sums], totals: &'a mut [[f32; LANES]]) -> Self {
        totals.fill([0.0; LANES]);
        Self { tile, totals, peaks: [f32::MIN; PASS], corrections: [0.0; PASS], steps: [0.0; PASS] }
    }

    /// Turns the tile's products into scores. `visible` has a bit for each position of a page
    /// that a query sees.
    #[inline(always)]
    pub fn score<S: Simd>(
        &mut self,
        simd: S,
        (query_scales, key_scales): (&[f32], Scales<S>),
        visible: impl Fn(usize, usize) -> u32,
    ) {
        let (count, mut highest) = (self.totals.len(), self.peaks);
        for (q, &scale) in query_scales.iter().enumerate() {
            let mut peak = simd.splat(f32::MIN);
            for (page, key_scales) in key_scales.iter().enumerate() {
                let seen = visible(q, page);
                for (half, stored) in self.tile[page * count + q].iter_mut().enumerate() {
                    let products = simd.mul(simd.convert(cast(*stored)), key_scales[half]);
                    let mut scores = simd.mul(products, simd.splat(scale));
                    if seen != u32::MAX {
                        scores = mask(simd, scores, seen >> (half * LANES));
                    }
                    (peak, *stored) = (simd.max(peak, scores), cast(scores));
                }
            }
            highest[q] = max(reduce(simd.store(peak), max), highest[q]);
        }
        let vectors = self.corrections.as_chunks_mut().0.iter_mut().take(count.div_ceil(LANES));
        for ((correction, old), new) in
            vectors.zip(self.peaks.as_chunks().0).zip(highest.as_chunks().0)
        {
            *correction = simd.store(exp2(simd, simd.sub(simd.load(old), simd.load(new))));
        }
        self.peaks = highest;
    }

    /// Turns the scores into weights, and writes those, times the values' scales, as `codes`.
    #[inline(always)]
    pub fn weigh<S: Simd>(&mut self, simd: S, value_scales: Scales<S>, codes: &mut [Factors]) {
        let count = self.totals.len();
        for (q, stored_total) in self.totals.iter_mut().enumerate() {
            let mut total = simd.mul(simd.load(stored_total), simd.splat(self.corrections[q]));
            let mut squares = simd.splat(MIN_SQUARE);
            for (page, value_scales) in value_scales.iter().enumerate() {
                for (half, stored) in self.tile[page * count + q].iter_mut().enumerate() {
                    let weights = exp2(simd, simd.sub(cast(*stored), simd.splat(self.peaks[q])));
                    let scaled = simd.mul(weights, value_scales[half]);
                    total = simd.add(total, weights);
                    (squares, *stored) = (simd.mul_add(scaled, scaled, squares), cast(scaled));
                }
            }
            *stored_total = simd.store(total);
            self.steps[q] = reduce(simd.store(squares), |a, b| a + b);
        }
        let mut factors = [0.0; PASS];
        for (step, factor) in self.steps[..count].iter_mut().zip(&mut factors) {
            *step = step.sqrt() / LENGTH;
            *factor = step.recip();
        }
        let pages = self.tile.chunks_exact(count).zip(codes.chunks_exact_mut(count));
        for (weights, codes) in pages.take(value_scales.len()) {
            for ((weights, codes), &factor) in weights.iter().zip(codes).zip(&factors) {
                let round = {
                    #[inline(always)]
                    |half: usize| simd.round(simd.mul(cast(weights[half]), simd.splat(factor)))
                };
                *codes = prepare(simd, simd.or(round(0), simd.shift_left(round(1), 16)), count);
            }
        }
    }

    /// The sum of a query's weights, with that of its `sink`.
    #[inline(always)]
    pub fn total(&self, q: usize, sink: Option<&f32>) -> f32 {
        let sunk = sink.map_or(0.0, |sink| exp(sink - self.peaks[q] * std::f32::consts::LN_2));
        reduce(self.totals[q], |a, b| a + b) + sunk
    }
}

/// Hides those of `scores` whose bit is not set in `seen`.
#[inline(always)]
fn mask<S: Simd>(simd: S, scores: S::Floats, seen: u32) -> S::Floats {
    let mut scores = simd.store(scores);
    for (lane, score) in scores.iter_mut().enumerate() {
        *score = if seen & 1 << lane != 0 { *score } else { f32::NEG_INFINITY };
    }
    simd.load(&scores)
}
