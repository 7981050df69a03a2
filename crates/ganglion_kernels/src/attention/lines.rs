//! The product behind both scores and mixed values: rows of 16-bit codes times lines of a page.

use bytemuck::{Pod, Zeroable, cast};

use super::{
    bytes,
    page::{KvFormat, LINE},
};
use crate::simd::{Kernel, LANES, Simd, unit};

/// One query's codes for a run of lines: a pair for each line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Factors(pub [i32; LANES]);

/// One query's sums for a line, in two vectors.
pub(super) type Sums = [[i32; LANES]; 2];

/// Up to sixteen lines.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub lines: &'a [u8],
    /// As many lines that will be needed next, to prefetch.
    pub ahead: *const u8,
}

impl Run<'_> {
    pub const EMPTY: Self = Self { lines: &[], ahead: std::ptr::null() };
}

/// Sets each query's `sums` to its factors times the lines, summed over all the `runs`.
pub(super) struct LineProduct<'a> {
    pub runs: &'a [Run<'a>],
    pub format: KvFormat,
    /// `[runs][queries]`, as [`prepare`] left them.
    pub factors: &'a [Factors],
    pub sums: &'a mut [Sums],
}

/// Puts sixteen pairs of codes in the form that `S` multiplies for this many `queries`.
#[inline(always)]
pub(super) fn prepare<S: Simd>(simd: S, pairs: S::Ints, queries: usize) -> Factors {
    if bytes::should_split::<S>(queries) { bytes::split_factors(simd, pairs) } else { cast(pairs) }
}

/// One half of a `line` of `BYTES` bytes.
#[inline(always)]
pub(super) fn load_pairs<S: Simd, const BYTES: usize>(
    simd: S,
    line: &[u8; BYTES],
    half: usize,
) -> S::Ints {
    if BYTES == 2 * LINE {
        simd.load_i8_pairs(unit(line, 0, half))
    } else {
        simd.load_ints(unit(line, 0, half))
    }
}

/// Prefetches the line that goes with the `index`th of a `run`.
#[inline(always)]
pub(super) fn prefetch<S: Simd, const BYTES: usize>(simd: S, run: &Run, index: usize) {
    for at in (0..BYTES).step_by(64) {
        simd.prefetch(run.ahead.wrapping_add(index * BYTES + at), false);
    }
}

impl Kernel for LineProduct<'_> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        match self.format {
            KvFormat::F16 => self.tiles::<S, { 4 * LINE }>(simd),
            KvFormat::Q8 => self.tiles::<S, { 2 * LINE }>(simd),
        }
    }
}

impl LineProduct<'_> {
    #[inline(always)]
    fn tiles<S: Simd, const BYTES: usize>(&mut self, simd: S) {
        if bytes::should_split::<S>(self.sums.len()) {
            return bytes::multiply::<S, BYTES>(simd, self);
        }
        let mut first = 0;
        while first < self.sums.len() {
            first += match (self.sums.len() - first).min(S::QUERIES) {
                1 => self.tile::<S, BYTES, 1>(simd, first),
                2 => self.tile::<S, BYTES, 2>(simd, first),
                3 => self.tile::<S, BYTES, 3>(simd, first),
                4 | 5 => self.tile::<S, BYTES, 4>(simd, first),
                6 | 7 => self.tile::<S, BYTES, 6>(simd, first),
                8..12 => self.tile::<S, BYTES, 8>(simd, first),
                _ => self.tile::<S, BYTES, 12>(simd, first),
            };
        }
    }

    /// Computes `Q` queries from `first`, and returns `Q`.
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

    /// Computes `H` halves from `half` of `Q` queries from `first`.
    #[inline(always)]
    fn pass<S: Simd, const BYTES: usize, const Q: usize, const H: usize>(
        &mut self,
        simd: S,
        first: usize,
        half: usize,
    ) {
        let mut sums = [[simd.splat_int(0); H]; Q];
        for (number, run) in self.runs.iter().enumerate() {
            let factors = &self.factors[number * self.sums.len() + first..][..Q];
            for (index, line) in run.lines.as_chunks::<BYTES>().0.iter().take(LANES).enumerate() {
                if first == 0 && half == 0 {
                    prefetch::<S, BYTES>(simd, run, index);
                }
                let mut pairs = [simd.splat_int(0); H];
                for h in 0..H {
                    pairs[h] = load_pairs(simd, line, half + h);
                }
                for q in 0..Q {
                    for h in 0..H {
                        sums[q][h] =
                            simd.dot_pairs(sums[q][h], pairs[h], factors[q].0[index % LANES]);
                    }
                }
            }
        }
        for (stored, sums) in self.sums[first..][..Q].iter_mut().zip(sums) {
            for h in 0..H {
                stored[half + h] = cast(sums[h]);
            }
        }
    }
}
