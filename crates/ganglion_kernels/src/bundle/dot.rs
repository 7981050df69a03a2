//! Bundle rows times activations.
//!
//! Each lane sums its own blocks in order, and the lanes are then added in a fixed order. A result
//! does not depend on the other rows or tokens in the call.

use std::{hint::black_box, marker::PhantomData};

use super::{PASS, RowInput, ahead::RowPrefetcher, products::Row, unsuited};
use crate::{
    Format, Kernels,
    math::reduce,
    matmul::{
        blocks::{Q4_0, Q8_0},
        float::Floats,
    },
    simd::{Kernel, Simd},
};

impl Kernels {
    /// Sets `out[i]` to `rows[i]` times `input`.
    ///
    /// Each slice starts at a bundle row, at any alignment, and may run on past its end.
    ///
    /// # Panics
    ///
    /// If `format` does not suit bundles, a row is shorter than the input, or `out` is too short.
    pub fn dot_rows(self, format: Format, rows: &[&[u8]], input: RowInput, out: &mut [f32]) {
        self.dot_rows_many(format, rows, &[input], out);
    }

    /// Sets `out[t * rows.len() + i]` to `rows[i]` times `inputs[t]`. The results are bit-identical
    /// to those of [`Self::dot_rows`], but each row is unpacked once for several tokens.
    ///
    /// # Panics
    ///
    /// As [`Self::dot_rows`] does.
    pub fn dot_rows_many(
        self,
        format: Format,
        rows: &[&[u8]],
        inputs: &[RowInput],
        out: &mut [f32],
    ) {
        let out = &mut out[..inputs.len() * rows.len()];
        let operands = Operands { rows, inputs, out };
        match format {
            Format::F32 => self.run(Product::<Floats<4, false>>(operands, PhantomData)),
            Format::F16 => self.run(Product::<Floats<2, false>>(operands, PhantomData)),
            Format::Bf16 => self.run(Product::<Floats<2, true>>(operands, PhantomData)),
            Format::Q8_0 => self.run(Product::<Q8_0>(operands, PhantomData)),
            Format::Q4_0 => self.run(Product::<Q4_0>(operands, PhantomData)),
            _ => unsuited(format),
        }
    }
}

struct Operands<'a> {
    rows: &'a [&'a [u8]],
    inputs: &'a [RowInput<'a>],
    out: &'a mut [f32],
}

struct Product<'a, R>(Operands<'a>, PhantomData<R>);

impl<R: Row> Kernel for Product<'_, R> {
    type Output = ();
    const DOTS: bool = R::QUANTIZED;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(mut operands, _) = self;
        if const { S::TOKENS >= 4 } {
            operands.take_tiles::<S, R, 4>(simd);
        } else if const { S::TOKENS >= 2 } {
            operands.take_tiles::<S, R, 2>(simd);
        }
        operands.take_tiles::<S, R, 1>(simd);
    }
}

impl Operands<'_> {
    /// Computes `T` tokens at a time, and leaves the remainder.
    #[inline(always)]
    fn take_tiles<S: Simd, R: Row, const T: usize>(&mut self, simd: S) {
        let (rows, tiles);
        (rows, (tiles, self.inputs)) = (self.rows, self.inputs.as_chunks::<T>());
        for inputs in tiles {
            let out;
            (out, self.out) = std::mem::take(&mut self.out).split_at_mut(T * rows.len());
            let size = R::bytes(&inputs[0]);
            let mut ahead = RowPrefetcher::start(simd, rows, size);
            for (pass, passing) in rows.chunks(PASS).enumerate() {
                let mut totals = [[simd.splat(0.0); T]; PASS];
                for index in 0..size.div_ceil(R::STRETCH_BYTES) {
                    let at = index * R::STRETCH_BYTES;
                    ahead.advance(simd, R::STRETCH_BYTES.min(size - at));
                    let mut x = [R::stretch(&inputs[0], index); T];
                    for t in 1..T {
                        x[t] = R::stretch(&inputs[t], index);
                    }
                    for (row, totals) in passing.iter().zip(&mut totals) {
                        // Without `black_box`, the compiler would hoist the inputs onto the stack.
                        R::add_products(simd, &row[at..], *black_box(&x), totals);
                    }
                }
                for (i, totals) in totals[..passing.len()].iter().enumerate() {
                    for t in 0..T {
                        let total = reduce(simd.store(totals[t]), |a, b| a + b);
                        out[t * rows.len() + pass * PASS + i] = total;
                    }
                }
            }
        }
    }
}
