//! A tile: a few pages of the cache, and their two products with a pass of queries.

use bytemuck::cast_slice;

use super::{
    Attention,
    latent::{self, Lines},
    lines::{Factors, LineProduct, Run, Sums},
    page::{HeadPage, KvFormat, LINE, MAX_KEY_DIM},
    softmax::TILE_PAGES,
};
use crate::simd::Simd;

/// The maximum number of runs of lines in a product.
const RUNS: usize = MAX_KEY_DIM / LINE;

/// The pages of a tile that some query sees.
pub(super) struct Tile<'a> {
    layout: HeadPage,
    pub len: usize,
    pages: [&'a [u8]; TILE_PAGES],
    /// The pages that follow, where there are any.
    next: [&'a [u8]; TILE_PAGES],
}

impl<'a> Tile<'a> {
    /// The first `len` of a list of pages, whose `numbers` go on with the next tile's.
    #[inline(always)]
    pub fn new(attention: &Attention<'a>, len: usize, numbers: impl Fn(usize) -> usize) -> Self {
        let (mut pages, mut next) = ([&[][..]; TILE_PAGES], [&[][..]; TILE_PAGES]);
        for index in 0..len {
            pages[index] = (attention.pages)(numbers(index));
            next[index] = (attention.pages)(numbers(len + index));
        }
        Self { layout: attention.layout, len, pages, next }
    }

    /// The scales of the keys (`which` 0) or of the values (1).
    #[inline(always)]
    pub fn scales<S: Simd>(&self, simd: S, which: usize) -> [[S::Floats; 2]; TILE_PAGES] {
        let mut scales = [[simd.splat(0.0); 2]; TILE_PAGES];
        for (scales, page) in scales.iter_mut().zip(&self.pages[..self.len]) {
            let [front, back] = self.layout.scales(page, which);
            *scales = [simd.load_bf16(front), simd.load_bf16(back)];
        }
        scales
    }

    /// Gives each page its `products` with the queries, and prefetches its values and the next tile's scales.
    #[inline(always)]
    pub fn multiply_keys<'s, S: Simd>(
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
            let ahead = if layout.latent.is_some() { next } else { values };
            for (index, (run, lines)) in
                runs.iter_mut().zip(keys.chunks(layout.run_bytes())).enumerate()
            {
                *run = Run { lines, ahead: ahead[index * layout.run_bytes()..].as_ptr() };
            }
            let runs = &runs[..layout.runs()];
            simd.run(LineProduct { runs, format: layout.format, factors, sums });
        }
    }

    /// Weighs one `run` of the values' dimensions, and prefetches that of the next tile's keys.
    /// Latent ones are first transposed into `scratch`.
    #[inline(always)]
    pub fn multiply_values<S: Simd>(
        &self,
        simd: S,
        run: usize,
        factors: &[Factors],
        sums: &mut [Sums],
        scratch: &mut [Lines],
    ) {
        let (layout, mut runs) = (self.layout, [Run::EMPTY; TILE_PAGES]);
        let at = run * layout.run_bytes();
        if layout.latent.is_some() {
            for ((run, lines), page) in runs.iter_mut().zip(scratch).zip(&self.pages[..self.len]) {
                latent::transpose(simd, layout.format, &page[at..], lines);
                let lines = cast_slice(lines);
                *run = Run { lines, ahead: lines.as_ptr() };
            }
            let runs = &runs[..self.len];
            return simd.run(LineProduct { runs, format: KvFormat::F16, factors, sums });
        }
        for index in 0..self.len {
            let lines = &self.pages[index][layout.values_at() + at..][..layout.run_bytes()];
            runs[index] = Run { lines, ahead: self.next[index][at..].as_ptr() };
        }
        simd.run(LineProduct { runs: &runs[..self.len], format: layout.format, factors, sums });
    }
}
