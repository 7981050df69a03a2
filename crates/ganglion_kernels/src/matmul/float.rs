//! Float panels times float activations: one fused multiply-add for each column, in order.

use super::tile::{Weights, prefetch};
use crate::{Inputs, PANEL_ROWS, simd::Simd};

/// An IEEE float of `BYTES` bytes or, with `BRAIN`, a `bf16`.
pub(crate) struct Floats<const BYTES: usize, const BRAIN: bool>;

impl<const BYTES: usize, const BRAIN: bool> Floats<BYTES, BRAIN> {
    #[inline(always)]
    pub(crate) fn column<S: Simd>(simd: S, column: &[[u8; BYTES]; PANEL_ROWS]) -> S::Floats {
        let bytes = column.as_flattened();
        match (BYTES, BRAIN) {
            (4, _) => simd.reinterpret(simd.load_ints(&bytes.as_chunks().0[0])),
            (_, false) => simd.load_f16(&bytes.as_chunks().0[0]),
            (_, true) => simd.load_bf16(&bytes.as_chunks().0[0]),
        }
    }
}

impl<const BYTES: usize, const BRAIN: bool> Weights for Floats<BYTES, BRAIN> {
    const FLOAT: bool = true;

    #[inline(always)]
    fn product<S: Simd, const P: usize, const T: usize>(
        simd: S,
        panels: [&[u8]; P],
        inputs: &Inputs,
        first: usize,
        mut ahead: *const u8,
    ) -> [[S::Floats; P]; T] {
        let cols = inputs.cols();
        let mut rows: [&[f32]; T] = [&[]; T];
        for (t, row) in rows.iter_mut().enumerate() {
            *row = &inputs.values(first + t)[..cols];
        }
        let mut columns: [&[_]; P] = [&[]; P];
        for (columns, panel) in columns.iter_mut().zip(panels) {
            *columns = &panel.as_chunks().0.as_chunks().0[..cols];
        }

        let mut totals = [[simd.splat(0.0); P]; T];
        for col in 0..cols {
            ahead = prefetch::<S, T>(simd, ahead, P * BYTES * PANEL_ROWS);
            for p in 0..P {
                let weights = Self::column(simd, &columns[p][col]);
                for t in 0..T {
                    totals[t][p] = simd.mul_add(weights, simd.splat(rows[t][col]), totals[t][p]);
                }
            }
        }
        totals
    }
}
