//! Causal attention over a paged KV cache.
//!
//! Both products are of 16-bit codes, and are summed exactly. The softmax between them is taken a tile
//! of positions at a time. Tiles start at fixed positions, and what a query cannot see adds exactly
//! zero, so a query's result is the same whichever others share its pass.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

mod bytes;
mod lines;
mod page;
mod softmax;

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use lines::{Factors, LineProduct, Run, Sums, prepare};
pub use page::{HeadPage, KvFormat, MAX_HEAD_DIM, PAGE_POSITIONS};
use page::{LINE, length_scale, to_codes};
use softmax::{Softmax, TILE, TILE_PAGES};

use crate::{
    GridMut, Kernels,
    simd::{Kernel, LANES, Simd},
};

/// The most runs of lines in a product.
const RUNS: usize = MAX_HEAD_DIM / LINE;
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
    pub const SCRATCH: usize = PASS * (3 * (MAX_HEAD_DIM + TILE) / 2 + LINE + LANES) + LANES;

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
        let mixed: &mut [[[f32; LANES]; 2]] = take(scratch, runs * count); // [runs][count]
        mixed.fill([[0.0; LANES]; 2]);

        let mut query_scales = [0.0; PASS];
        let mut codes = [0; MAX_HEAD_DIM];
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
        let needed = visible(0).start / PAGE_POSITIONS..ends[count - 1].div_ceil(PAGE_POSITIONS);
        for number in needed.start / TILE_PAGES..needed.end.div_ceil(TILE_PAGES) {
            let pages =
                needed.start.max(number * TILE_PAGES)..needed.end.min((number + 1) * TILE_PAGES);
            let (tile, start) =
                (Tile::new(&attention, &pages, needed.end), pages.start * PAGE_POSITIONS);
            tile.multiply_keys(simd, query_codes, softmax.tile.chunks_exact_mut(count));
            let seen =
                |q| visible(q).start.saturating_sub(start)..ends[q].saturating_sub(start).min(TILE);
            softmax.score(simd, (&query_scales[..count], &tile.scales(simd, 0)[..tile.len]), seen);
            softmax.weigh(simd, &tile.scales(simd, 1)[..tile.len], weight_codes);
            for (run, mixed) in mixed.chunks_exact_mut(count).enumerate() {
                tile.multiply_values(simd, run, weight_codes, sums);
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
            let out = &mut out.row(query / group)[query % group * dim..][..dim];
            for (run, out) in out.chunks_mut(LINE).enumerate() {
                for (out, mixed) in out.iter_mut().zip(mixed[run * count + q].as_flattened()) {
                    *out = mixed * scale;
                }
            }
        }
    }
}

/// Cuts `len` values off the `scratch`.
#[inline(always)]
fn take<'a, T: bytemuck::Pod>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [T] {
    let floats = scratch.split_off_mut(..len * size_of::<T>() / size_of::<f32>());
    cast_slice_mut(floats.expect("the scratch has `Attention::SCRATCH` floats"))
}

/// The pages of a tile that some query sees.
struct Tile<'a> {
    layout: HeadPage,
    len: usize,
    pages: [&'a [u8]; TILE_PAGES],
    /// The pages that follow, where there are any.
    next: [&'a [u8]; TILE_PAGES],
}

impl<'a> Tile<'a> {
    #[inline(always)]
    fn new(attention: &Attention<'a>, numbers: &Range<usize>, end: usize) -> Self {
        let (mut pages, mut next) = ([&[][..]; TILE_PAGES], [&[][..]; TILE_PAGES]);
        for (index, number) in numbers.clone().enumerate() {
            pages[index] = (attention.pages)(number);
            next[index] = (attention.pages)((end - 1).min(numbers.end + index));
        }
        Self { layout: attention.layout, len: numbers.len(), pages, next }
    }

    /// The scales of the keys (`which` 0) or of the values (1).
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, which: usize) -> [[S::Floats; 2]; TILE_PAGES] {
        let mut scales = [[simd.splat(0.0); 2]; TILE_PAGES];
        for (scales, page) in scales.iter_mut().zip(&self.pages[..self.len]) {
            let [front, back] = self.layout.scales(page, which);
            *scales = [simd.load_bf16(front), simd.load_bf16(back)];
        }
        scales
    }

    /// Gives each page its `products` with the queries, and prefetches its values and the next tile's scales.
    #[inline(always)]
    fn multiply_keys<'s, S: Simd>(
        &self,
        simd: S,
        factors: &[Factors],
        products: impl Iterator<Item = &'s mut [Sums]>,
    ) {
        let (layout, mut runs) = (self.layout, [Run::EMPTY; RUNS]);
        for ((page, next), sums) in self.pages[..self.len].iter().zip(self.next).zip(products) {
            simd.prefetch(layout.scales(next, 0).as_ptr().cast(), false);
            simd.prefetch(layout.scales(next, 1).as_ptr().cast(), false);
            let (keys, values) = page.split_at(layout.values_at());
            for (index, (run, lines)) in
                runs.iter_mut().zip(keys.chunks(layout.run_bytes())).enumerate()
            {
                *run = Run { lines, ahead: values[index * layout.run_bytes()..].as_ptr() };
            }
            let runs = &runs[..layout.runs()];
            simd.run(LineProduct { runs, format: layout.format, factors, sums });
        }
    }

    /// Weighs one `run` of the values' dimensions, and prefetches that of the next tile's keys.
    #[inline(always)]
    fn multiply_values<S: Simd>(
        &self,
        simd: S,
        run: usize,
        factors: &[Factors],
        sums: &mut [Sums],
    ) {
        let (layout, mut runs) = (self.layout, [Run::EMPTY; TILE_PAGES]);
        let at = run * layout.run_bytes();
        for index in 0..self.len {
            let lines = &self.pages[index][layout.values_at() + at..][..layout.run_bytes()];
            runs[index] = Run { lines, ahead: self.next[index][at..].as_ptr() };
        }
        simd.run(LineProduct { runs: &runs[..self.len], format: layout.format, factors, sums });
    }
}
