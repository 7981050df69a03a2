//! Causal attention over a paged KV cache.
//!
//! The softmax is taken a tile of positions at a time, rescaling what came before. Tiles start at
//! fixed positions, and what a query cannot see adds exactly zero, so a query's result is the
//! same whichever others share its pass.

mod lines;
mod page;

use std::ops::Range;

use lines::{LineProduct, Strided};
use page::LINE;
pub use page::{HeadPage, KvFormat, MAX_HEAD_DIM, PAGE_POSITIONS};

use crate::{
    GridMut, Kernels,
    math::{exp, max, reduce},
    simd::{Kernel, LANES, Simd},
};

/// The number of pages in a tile of the softmax.
const TILE_PAGES: usize = 4;
const TILE: usize = TILE_PAGES * PAGE_POSITIONS;
/// The number of queries that share a pass over the cache.
const PASS: usize = 48;

/// The queries that share one KV head, at consecutive positions of one sequence.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The layout of the head's pages.
    pub layout: HeadPage,
    /// The head's part of each page, by the page's index. It is asked only for the pages that some
    /// query sees a position of, so those before the window may have been freed.
    pub pages: &'a dyn Fn(usize) -> &'a [u8],
    /// A row of queries for each position, as wide as the output.
    pub queries: &'a [f32],
    /// The distance from one row of `queries` to the next.
    pub stride: usize,
    /// The position of the first row.
    pub position: usize,
    /// What scores are multiplied by.
    pub scale: f32,
    /// How many positions a query sees, its own included.
    pub window: usize,
    /// Empty, or for each query of a row a score that joins its softmax and has no value.
    pub sinks: &'a [f32],
}

impl Attention<'_> {
    /// The number of floats of scratch that [`Kernels::attend`] needs.
    pub const SCRATCH: usize = PASS * (2 * MAX_HEAD_DIM + TILE + LANES);

    /// How many rows make one full pass, when `group` queries share a KV head.
    pub const fn rows_in_a_pass(group: usize) -> usize {
        if group < PASS { PASS / group } else { 1 }
    }
}

impl Kernels {
    /// Mixes the cached values by each query's softmax over the keys up to its own position.
    pub fn attend(self, attention: Attention, mut out: GridMut, scratch: &mut [f32]) {
        let group = out.cols() / attention.layout.head_dim;
        let count = out.rows() * group;
        for first in (0..count).step_by(PASS) {
            let queries = first..count.min(first + PASS);
            self.run(Pass { attention, group, queries, out: &mut out, scratch });
        }
    }
}

struct Pass<'a, 'b, 'c> {
    attention: Attention<'a>,
    group: usize,
    /// Numbered along the rows.
    queries: Range<usize>,
    out: &'b mut GridMut<'c>,
    scratch: &'b mut [f32],
}

impl Kernel for Pass<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention, group, queries, out, scratch } = self;
        let Attention { layout, pages, .. } = attention;
        let (count, dim, padded, format) =
            (queries.len(), layout.head_dim, layout.padded_dim(), layout.format);
        let (scores, scratch) = scratch.split_at_mut(count * TILE); // [count][TILE]
        let (totals, scratch) = scratch.split_at_mut(count * LANES); // [count][LANES]
        let (mixed, scratch) = scratch.split_at_mut(count * padded); // [count][padded]
        let scaled = &mut scratch[..count * dim]; // [count][dim]
        let mut peaks = [f32::MIN; PASS];
        totals.fill(0.0);
        mixed.fill(0.0);
        for (query, scaled) in queries.clone().zip(scaled.chunks_exact_mut(dim)) {
            let source =
                &attention.queries[query / group * attention.stride + query % group * dim..][..dim];
            for (scaled, source) in scaled.iter_mut().zip(source) {
                *scaled = source * attention.scale;
            }
        }

        let visible = |query: usize| {
            let end = attention.position + query / group + 1;
            end.saturating_sub(attention.window)..end
        };
        let needed = visible(queries.start).start / PAGE_POSITIONS
            ..visible(queries.end - 1).end.div_ceil(PAGE_POSITIONS);
        for tile in needed.start / TILE_PAGES..needed.end.div_ceil(TILE_PAGES) {
            let tile = needed.start.max(tile * TILE_PAGES)..needed.end.min((tile + 1) * TILE_PAGES);
            let width = tile.len() * PAGE_POSITIONS;
            for (index, page) in tile.clone().map(pages).enumerate() {
                let (lines, ahead) = page.split_at(layout.values_at());
                let factors = Strided { values: &*scaled, stride: dim };
                let sums = Strided { values: &mut scores[index * LINE..], stride: TILE };
                simd.run(LineProduct {
                    queries: count,
                    factors,
                    lines,
                    format,
                    sums,
                    fresh: true,
                    ahead,
                });
                apply_scales(layout, page, 0, scores, index);
            }

            for (q, query) in queries.clone().enumerate() {
                let scores = &mut scores[q * TILE..][..width];
                let (seen, start) = (visible(query), tile.start * PAGE_POSITIONS);
                scores[..seen.start.saturating_sub(start).min(width)].fill(f32::NEG_INFINITY);
                scores[seen.end.saturating_sub(start).min(width)..].fill(f32::NEG_INFINITY);
                soften(
                    scores,
                    &mut peaks[q],
                    &mut totals.as_chunks_mut().0[q],
                    &mut mixed[q * padded..][..padded],
                );
            }

            for (index, number) in tile.enumerate() {
                let page = pages(number);
                apply_scales(layout, page, 1, scores, index);
                let next = if number + TILE_PAGES < needed.end {
                    pages(number + TILE_PAGES)
                } else {
                    page
                };
                let size = PAGE_POSITIONS * layout.line_bytes();
                for (part, lines) in
                    page[layout.values_at()..layout.scales_at()].chunks_exact(size).enumerate()
                {
                    let factors = Strided { values: &scores[index * LINE..], stride: TILE };
                    let sums = Strided { values: &mut mixed[part * LINE..], stride: padded };
                    let ahead = &next[part * size..];
                    simd.run(LineProduct {
                        queries: count,
                        factors,
                        lines,
                        format,
                        sums,
                        fresh: false,
                        ahead,
                    });
                }
            }
        }

        for (((query, mixed), total), peak) in
            queries.zip(mixed.chunks_exact(padded)).zip(totals.as_chunks().0).zip(peaks)
        {
            let sunk = attention.sinks.get(query % group).map_or(0.0, |sink| exp(sink - peak));
            let scale = (reduce(*total, |a, b| a + b) + sunk).recip();
            for (out, mixed) in
                out.row(query / group)[query % group * dim..][..dim].iter_mut().zip(mixed)
            {
                *out = mixed * scale;
            }
        }
    }
}

/// Multiplies a page's scores by the scales of its keys (`which` 0) or values (1), if it has any.
#[inline(always)]
fn apply_scales(layout: HeadPage, page: &[u8], which: usize, scores: &mut [f32], index: usize) {
    if layout.format == KvFormat::Q8 {
        let scales: [f32; LINE] = bytemuck::pod_read_unaligned(
            &page[layout.scales_at() + which * 4 * LINE..][..4 * LINE],
        );
        for row in scores.chunks_exact_mut(TILE) {
            for (score, scale) in row[index * LINE..][..LINE].iter_mut().zip(scales) {
                *score *= scale;
            }
        }
    }
}

/// Turns a tile's scores into weights relative to the highest score so far, and brings the
/// running `total` of weights and the `mixed` values to the same base.
///
/// NEON needs no inlining to be used, and on its own this keeps its constants in registers.
#[cfg_attr(target_arch = "aarch64", inline(never))]
#[cfg_attr(not(target_arch = "aarch64"), inline(always))]
fn soften(scores: &mut [f32], peak: &mut f32, total: &mut [f32; LANES], mixed: &mut [f32]) {
    let mut peaks = [*peak; LANES];
    for scores in scores.as_chunks::<LANES>().0 {
        for (peak, score) in peaks.iter_mut().zip(scores) {
            *peak = max(*score, *peak);
        }
    }
    let highest = reduce(peaks, max);
    if highest > *peak {
        let correction = exp(*peak - highest);
        total.iter_mut().for_each(|total| *total *= correction);
        mixed.iter_mut().for_each(|mixed| *mixed *= correction);
        *peak = highest;
    }
    for score in scores.iter_mut() {
        *score = exp(*score - highest);
    }
    let mut lanes = *total;
    for weights in scores.as_chunks::<LANES>().0 {
        for (lane, weight) in lanes.iter_mut().zip(weights) {
            *lane += weight;
        }
    }
    *total = lanes;
}
