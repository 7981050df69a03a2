//! The product behind both scores and mixed values: a few rows of floats times lines of a page.

use super::page::{KvFormat, LINE};
use crate::simd::{Kernel, LANES, Simd, unit};

/// A row-major matrix in a slice that starts at its first element.
pub(super) struct Strided<T> {
    pub(super) values: T,
    pub(super) stride: usize,
}

/// `sums[q][i] += Σ factors[q][k] * lines[k][i]`, for each of `queries` rows, in order of `k`.
pub(super) struct LineProduct<'a> {
    pub(super) queries: usize,
    pub(super) factors: Strided<&'a [f32]>,
    pub(super) lines: &'a [u8],
    pub(super) format: KvFormat,
    pub(super) sums: Strided<&'a mut [f32]>,
    /// Whether the sums start from zero.
    pub(super) fresh: bool,
    /// Lines that will be needed next, to prefetch.
    pub(super) ahead: &'a [u8],
}

impl Kernel for LineProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        match self.format {
            KvFormat::F16 => self.tiles::<S, { 2 * LINE }>(simd),
            KvFormat::Q8 => self.tiles::<S, LINE>(simd),
        }
    }
}

impl LineProduct<'_> {
    #[inline(always)]
    fn tiles<S: Simd, const BYTES: usize>(&mut self, simd: S) {
        let mut first = 0;
        while first < self.queries {
            first += match (self.queries - first).min(S::QUERIES) {
                1 => self.tile::<S, BYTES, 1>(simd, first),
                2 => self.tile::<S, BYTES, 2>(simd, first),
                3 => self.tile::<S, BYTES, 3>(simd, first),
                4 | 5 => self.tile::<S, BYTES, 4>(simd, first),
                _ => self.tile::<S, BYTES, 6>(simd, first),
            };
        }
    }

    /// Computes `Q` rows from `first`, and returns `Q`.
    #[inline(always)]
    fn tile<S: Simd, const BYTES: usize, const Q: usize>(
        &mut self,
        simd: S,
        first: usize,
    ) -> usize {
        if const { Q > S::QUERIES } {
            unreachable!("no tile has {Q} queries");
        } else if const { Q <= S::WHOLE_LINE_QUERIES } {
            self.pass::<S, BYTES, Q, 2>(simd, first, 0);
        } else {
            self.pass::<S, BYTES, Q, 1>(simd, first, 0);
            self.pass::<S, BYTES, Q, 1>(simd, first, 1);
        }
        Q
    }

    /// Computes `H` halves from `half` of `Q` rows from `first`.
    #[inline(always)]
    fn pass<S: Simd, const BYTES: usize, const Q: usize, const H: usize>(
        &mut self,
        simd: S,
        first: usize,
        half: usize,
    ) {
        let lines = self.lines.as_chunks::<BYTES>().0;
        let mut factors: [&[f32]; Q] = [&[]; Q];
        let mut sums = [[simd.splat(0.0); H]; Q];
        for (q, (factors, sums)) in factors.iter_mut().zip(&mut sums).enumerate() {
            *factors = &self.factors.values[(first + q) * self.factors.stride..][..lines.len()];
            if !self.fresh {
                for (sum, stored) in sums.iter_mut().zip(&self.sums.halves(first + q)[half..]) {
                    *sum = simd.load(stored);
                }
            }
        }
        for (k, line) in lines.iter().enumerate() {
            if first == 0 && half == 0 {
                simd.prefetch(self.ahead.as_ptr().wrapping_add(k * BYTES), false);
            }
            for h in 0..H {
                let elements = if BYTES == LINE {
                    simd.convert(simd.load_i8(unit(line, 0, half + h)))
                } else {
                    simd.load_f16(unit(line, 0, half + h))
                };
                for (sums, factors) in sums.iter_mut().zip(factors) {
                    sums[h] = simd.mul_add(simd.splat(factors[k]), elements, sums[h]);
                }
            }
        }
        for (q, sums) in sums.into_iter().enumerate() {
            for (stored, sum) in self.sums.halves(first + q)[half..].iter_mut().zip(sums) {
                *stored = simd.store(sum);
            }
        }
    }
}

impl Strided<&mut [f32]> {
    /// The two halves of the line at the start of a row.
    #[inline(always)]
    fn halves(&mut self, row: usize) -> &mut [[f32; LANES]] {
        self.values[row * self.stride..][..LINE].as_chunks_mut().0
    }
}
