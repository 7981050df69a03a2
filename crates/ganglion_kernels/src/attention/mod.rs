//! Causal attention over a paged KV cache.
//!
//! The query-key and weight-value products both use 16-bit integers, and are summed exactly. The
//! softmax is computed one tile of positions at a time. Tiles start at fixed positions and masked
//! positions add exactly zero, so a query's result does not depend on the other queries in its
//! pass.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

mod bytes;
mod latent;
mod lines;
mod page;
mod softmax;
mod tile;

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};
use latent::Lines;
use lines::{Factors, Sums, prepare};
pub use page::{HeadPage, KvFormat, MAX_HEAD_DIM, MAX_KEY_DIM, PAGE_POSITIONS};
use page::{LINE, length_scale, to_codes};
use softmax::{Softmax, TILE, TILE_PAGES};
use tile::Tile;

use crate::{
    GridMut, Kernels,
    simd::{Kernel, LANES, Simd},
};

/// The number of queries that share a pass over the cache.
const PASS: usize = 48;

/// The positions in one page that a query attends to, in sparse attention.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SelectedPage {
    /// The page's index.
    pub index: u32,
    /// A mask with one bit per position in the page.
    pub positions: u32,
}

/// The queries that share one KV head, at consecutive positions of one sequence.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The layout of the head's pages.
    pub layout: HeadPage,
    /// Returns the head's part of the page with a given index. It is called only for pages that
    /// some query attends to, so pages before the sliding window may have been freed.
    pub pages: &'a dyn Fn(usize) -> &'a [u8],
    /// One row of queries per position. A row has as many heads as a row of the output.
    pub queries: &'a [f32],
    /// The distance from one row of `queries` to the next.
    pub stride: usize,
    /// The position of the first row.
    pub position: usize,
    /// The factor that attention scores are multiplied by.
    pub scale: f32,
    /// The sliding window: how many positions a query attends to, including its own.
    pub window: usize,
    /// Attention sinks: one extra softmax logit for each query of a row, or empty for none.
    pub sinks: &'a [f32],
    /// For sparse attention, the only positions that the queries attend to, regardless of
    /// `position` and `window`. Tiles are then formed from these pages alone. Empty for ordinary
    /// attention.
    pub selected: &'a [SelectedPage],
}

impl Attention<'_> {
    /// The number of floats of scratch that [`Kernels::attend`] needs.
    pub const SCRATCH: usize = PASS * (3 * (MAX_KEY_DIM + TILE) / 2 + LINE + LANES)
        + TILE_PAGES * size_of::<Lines>() / size_of::<f32>()
        + LANES;

    /// How many rows make one full pass, when `group` queries share a KV head.
    pub const fn rows_in_a_pass(group: usize) -> usize {
        if group < PASS { PASS / group } else { 1 }
    }
}

impl Kernels {
    /// Computes causal attention for one KV head: each query attends to the positions up to its
    /// own.
    pub fn attend(self, attention: Attention, mut out: GridMut, scratch: &mut [f32]) {
        let group = out.cols() / attention.layout.value_dim();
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
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention, group, queries, out, scratch } = self;
        let (layout, count) = (attention.layout, queries.len());
        let (dim, runs) = (layout.head_dim, layout.runs());
        let aligned = scratch.as_ptr().align_offset(size_of::<S::Floats>());
        let scratch = &mut &mut scratch[aligned..];
        let mut softmax = Softmax::new(take(scratch, TILE_PAGES * count), take(scratch, count));
        let query_codes: &mut [Factors] = take(scratch, runs * count); // [runs][count]
        let weight_codes: &mut [Factors] = take(scratch, TILE_PAGES * count); // [pages][count]
        let sums: &mut [Sums] = take(scratch, count);
        let transposed: &mut [Lines] = take(scratch, TILE_PAGES);
        let value_dim = layout.value_dim();
        // `[runs][count]`
        let mixed: &mut [[[f32; LANES]; 2]] = take(scratch, value_dim.div_ceil(LINE) * count);
        mixed.fill([[0.0; LANES]; 2]);

        let mut query_scales = [0.0; PASS];
        let mut codes = [0; MAX_KEY_DIM];
        for (q, query) in queries.clone().enumerate() {
            let at = query / group * attention.stride + query % group * dim;
            let floats = &attention.queries[at..][..dim];
            let scale = length_scale(floats);
            to_codes(floats, scale, &mut codes);
            query_scales[q] = scale * attention.scale * std::f32::consts::LOG2_E;
            for (run, codes) in codes.as_chunks::<LINE>().0[..runs].iter().enumerate() {
                query_codes[run * count + q] = prepare(simd, cast(*codes), count);
            }
        }

        let mut ends = [0; PASS];
        for (end, query) in ends.iter_mut().zip(queries.clone()) {
            *end = attention.position + query / group + 1;
        }
        let visible = |q: usize| ends[q].saturating_sub(attention.window)..ends[q];
        // Indices into the list of selected pages, or page indices if there is no selection.
        let selected = attention.selected;
        let needed = match selected {
            [] => visible(0).start / PAGE_POSITIONS..ends[count - 1].div_ceil(PAGE_POSITIONS),
            _ => 0..selected.len(),
        };
        for number in needed.start / TILE_PAGES..needed.end.div_ceil(TILE_PAGES) {
            let pages =
                needed.start.max(number * TILE_PAGES)..needed.end.min((number + 1) * TILE_PAGES);
            let tile = Tile::new(&attention, pages.len(), |index| {
                let place = (pages.start + index).min(needed.end - 1);
                selected.get(place).map_or(place, |page| page.index as usize)
            });
            tile.multiply_keys(simd, query_codes, softmax.tile.chunks_exact_mut(count));
            let seen = |q, page: usize| match selected.get(pages.start + page) {
                Some(page) => page.positions,
                None => in_page(visible(q), pages.start + page),
            };
            softmax.score(simd, (&query_scales[..count], &tile.scales(simd, 0)[..tile.len]), seen);
            softmax.weigh(simd, &tile.scales(simd, 1)[..tile.len], weight_codes);
            for (run, mixed) in mixed.chunks_exact_mut(count).enumerate() {
                tile.multiply_values(simd, run, weight_codes, sums, transposed);
                for (q, (mixed, sums)) in mixed.iter_mut().zip(&*sums).enumerate() {
                    let (correction, step) = (softmax.corrections[q], softmax.steps[q]);
                    for (mixed, sums) in mixed.iter_mut().zip(sums) {
                        let earlier = simd.mul(simd.load(mixed), simd.splat(correction));
                        let sums = simd.convert(cast(*sums));
                        *mixed = simd.store(simd.mul_add(sums, simd.splat(step), earlier));
                    }
                }
            }
        }

        for (q, query) in queries.enumerate() {
            let scale = softmax.total(q, attention.sinks.get(query % group)).recip();
            let out = &mut out.row(query / group)[query % group * value_dim..][..value_dim];
            for (run, out) in out.chunks_mut(LINE).enumerate() {
                for (out, mixed) in out.iter_mut().zip(mixed[run * count + q].as_flattened()) {
                    *out = mixed * scale;
                }
            }
        }
    }
}

/// A bit for each position of a `page` that is among the `positions`.
#[inline(always)]
fn in_page(positions: Range<usize>, page: usize) -> u32 {
    let before =
        |end: usize| (1_u64 << end.saturating_sub(page * PAGE_POSITIONS).min(PAGE_POSITIONS)) - 1;
    (before(positions.end) & !before(positions.start)) as u32
}

/// Cuts `len` values off the `scratch`.
#[inline(always)]
fn take<'a, T: Pod>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [T] {
    let floats = scratch.split_off_mut(..len * size_of::<T>() / size_of::<f32>());
    cast_slice_mut(floats.expect("the scratch has `Attention::SCRATCH` floats"))
}
