//! Exact sums of bundle rows, each times a factor.
//!
//! Every term is an integer that depends on its own row and factor alone, so no order or grouping
//! of the rows changes a sum. A float weight is rounded as [`Kernels::add_exact`] would. A
//! quantized block rounds its factor times its scale to a *multiplier*, and each of its weights
//! adds that many times its code, less the code's zero.

use std::{marker::PhantomData, mem::take};

use bytemuck::Zeroable;

use super::{
    GROUP_COLS, PASS,
    ahead::RowPrefetcher,
    narrow::{Add, Drain, NarrowSums},
    unsuited,
};
use crate::{
    Format, InputBlock, Kernels,
    elementwise::{TERM_LIMIT, UNIT, units},
    matmul::{
        blocks::{Blocks, Q4_0, Q8_0},
        float::Floats,
    },
    simd::{Kernel, LANES, Simd},
};

/// One thread's running fixed-point sum of bundle rows. See [`Kernels::add_rows`].
#[derive(Clone, Debug)]
pub struct RowSum {
    /// Quantized rows, for as long as they fit in 32 bits.
    narrow: Vec<NarrowSums>,
    /// The 64-bit sums of everything else, in natural order.
    wide: Vec<i64>,
    /// The format and the width of what was added since the last pour.
    rows: Option<(Format, usize)>,
    /// Whether any of it is in `wide`.
    widened: bool,
}

impl RowSum {
    /// An empty sum, with room for rows of up to `most_cols` weights.
    pub fn new(most_cols: usize) -> Self {
        let groups = most_cols.div_ceil(GROUP_COLS);
        Self {
            narrow: vec![NarrowSums::zeroed(); groups],
            wide: vec![0; groups * GROUP_COLS],
            rows: None,
            widened: false,
        }
    }

    /// The memory that [`Self::new`] allocates.
    pub const fn bytes(most_cols: usize) -> usize {
        most_cols.div_ceil(GROUP_COLS) * (size_of::<NarrowSums>() + size_of::<[i64; GROUP_COLS]>())
    }
}

impl Kernels {
    /// Adds `factors[i]` times `rows[i]`, of `cols` weights, to `sum`.
    ///
    /// Returns false if a term is NaN or reaches ±2²⁵. The sum is then invalid until [`Self::pour`]
    /// clears it. For a quantized block, the limit applies to the largest term that any code could
    /// give.
    ///
    /// # Panics
    ///
    /// If `format` does not suit bundles, the lengths do not fit, or `sum` holds rows of another
    /// format or width.
    #[must_use]
    pub fn add_rows(
        self,
        format: Format,
        cols: usize,
        rows: &[&[u8]],
        factors: &[f32],
        sum: &mut RowSum,
    ) -> bool {
        assert_eq!(rows.len(), factors.len(), "each row needs one factor");
        assert!(cols <= sum.wide.len(), "the sum has no room for {cols} columns");
        if rows.is_empty() {
            return true;
        }
        let held = *sum.rows.get_or_insert((format, cols));
        assert_eq!(held, (format, cols), "the sum must be poured before its rows change");
        let terms = Terms { rows, factors, cols, sum };
        match format {
            Format::F32 => self.run(Sum::<Floats<4, false>>(terms, PhantomData)),
            Format::F16 => self.run(Sum::<Floats<2, false>>(terms, PhantomData)),
            Format::Bf16 => self.run(Sum::<Floats<2, true>>(terms, PhantomData)),
            Format::Q8_0 => self.run(Sum::<Q8_0>(terms, PhantomData)),
            Format::Q4_0 => self.run(Sum::<Q4_0>(terms, PhantomData)),
            _ => unsuited(format),
        }
    }

    /// Adds `sum` to `sums`, which use the fixed-point format of [`Self::add_exact`], and clears
    /// `sum`.
    ///
    /// # Panics
    ///
    /// If `sums` is not as long as the rows that were added.
    pub fn pour(self, sum: &mut RowSum, sums: &mut [i64]) {
        let Some((format, cols)) = sum.rows.take() else { return };
        assert_eq!(sums.len(), cols, "the sums and the rows differ in width");
        for (narrow, out) in sum.narrow.iter_mut().zip(sums.chunks_mut(GROUP_COLS)) {
            match format {
                Format::Q8_0 => self.run(Drain::<Q8_0>(narrow, out, PhantomData)),
                Format::Q4_0 => self.run(Drain::<Q4_0>(narrow, out, PhantomData)),
                _ => break,
            }
        }
        if take(&mut sum.widened) {
            let (wide, padding) = sum.wide[..cols.next_multiple_of(GROUP_COLS)].split_at_mut(cols);
            padding.fill(0);
            self.vectorized(
                #[inline(always)]
                || {
                    for (sum, wide) in sums.iter_mut().zip(wide) {
                        *sum = sum.wrapping_add(take(wide));
                    }
                },
            );
        }
    }
}

struct Terms<'a> {
    rows: &'a [&'a [u8]],
    factors: &'a [f32],
    cols: usize,
    sum: &'a mut RowSum,
}

struct Sum<'a, R>(Terms<'a>, PhantomData<R>);

impl<const BYTES: usize, const BRAIN: bool> Kernel for Sum<'_, Floats<BYTES, BRAIN>> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> bool {
        let Terms { rows, factors, cols, sum } = self.0;
        sum.widened = true;
        let sums = &mut sum.wide.as_chunks_mut::<LANES>().0[..cols.div_ceil(LANES)];
        let mut ahead = RowPrefetcher::start(simd, rows, sums.len() * BYTES * LANES);
        let mut largest = [0; LANES];
        for (rows, factors) in rows.chunks(PASS).zip(factors.chunks(PASS)) {
            for (index, sums) in sums.iter_mut().enumerate() {
                ahead.advance(simd, BYTES * LANES);
                let mut running = *sums;
                for (row, &factor) in rows.iter().zip(factors) {
                    let group = &row.as_chunks().0.as_chunks().0[index];
                    let weights = Floats::<BYTES, BRAIN>::column(simd, group);
                    let terms = simd.store(simd.mul(weights, simd.splat(factor)));
                    for lane in 0..LANES {
                        largest[lane] = terms[lane].abs().to_bits().max(largest[lane]);
                        running[lane] = running[lane].wrapping_add(units(terms[lane]));
                    }
                }
                *sums = running;
            }
        }
        largest.iter().all(|&bits| bits < TERM_LIMIT.to_bits())
    }
}

impl<B: Blocks> Kernel for Sum<'_, B> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> bool {
        let Terms { rows, factors, cols, sum } = self.0;
        let (size, count) = (B::FORMAT.group_bytes(), cols.div_ceil(GROUP_COLS));
        let ahead = &mut RowPrefetcher::start(simd, rows, count * size);
        for (rows, factors) in rows.chunks(PASS).zip(factors.chunks(PASS)) {
            for (index, narrow) in sum.narrow[..count].iter_mut().enumerate() {
                let at = index * size;
                if simd.run(Add::<B>::new(rows, factors, at, narrow, ahead)) {
                    continue;
                }
                // Makes room, and takes the rows one by one in case any is too large by itself.
                sum.widened = true;
                let wide = &mut sum.wide[index * GROUP_COLS..][..GROUP_COLS];
                simd.run(Drain::<B>(narrow, wide, PhantomData));
                for (&row, &factor) in rows.iter().zip(factors) {
                    let idle = &mut RowPrefetcher::default();
                    if !simd.run(Add::<B>::new(&[row], &[factor], at, narrow, idle))
                        && !add_wide::<S, B>(simd, &row[at..][..size], factor, wide)
                    {
                        return false;
                    }
                }
            }
        }
        true
    }
}

/// Adds one quantized group in 64 bits, unless a multiplier is out of range.
#[inline(always)]
fn add_wide<S: Simd, B: Blocks>(simd: S, group: &[u8], factor: f32, sums: &mut [i64]) -> bool {
    let multipliers = simd.mul(B::scale(simd, group, 0), simd.splat(factor / UNIT as f32));
    let mut codes = [[[0_u8; 4]; LANES]; 8];
    for quad in 0..8 {
        codes[quad] = bytemuck::cast(B::codes(simd, group, 0, quad));
    }
    let limit = TERM_LIMIT / UNIT as f32 / B::ZERO as f32;
    let blocks = sums.as_chunks_mut::<{ InputBlock::LEN }>().0;
    for (lane, (multiplier, sums)) in simd.store(multipliers).iter().zip(blocks).enumerate() {
        if multiplier.is_nan() || multiplier.abs() >= limit {
            return false;
        }
        let multiplier = multiplier.round_ties_even() as i64;
        for (i, sum) in sums.iter_mut().enumerate() {
            let code = i64::from(codes[i / 4][lane][i % 4]) - B::ZERO as i64;
            *sum = sum.wrapping_add(multiplier * code);
        }
    }
    true
}
