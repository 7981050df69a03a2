//! Matrix products, for one token or many.
//!
//! A few tokens are multiplied in [tiles](tile), directly from the stored weights, and more as a
//! [batch]. The choice affects only the speed, never the result.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

mod batch;
pub(crate) mod blocks;
mod codebook;
pub(crate) mod float;
mod k_blocks;
mod low_bit;
mod paired;
mod quantized;
mod stage;
mod tile;

use std::marker::PhantomData;

use batch::Batch;
use blocks::Blocks;
use codebook::Coded;
use float::Floats;
use stage::{Asymmetric, Staged, Symmetric, Unpack};
use tile::Weights;

use crate::{
    Format, GridMut, Inputs, Kernels, PANEL_ROWS,
    codebook::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs},
    dequantize, panel_row,
};

/// A matrix of weights, laid out in [panels](Kernels::interleave).
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    format: Format,
    cols: usize,
    bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// The granularity for splitting a matrix by rows. With this many `inputs`, a strip runs at
    /// full speed if its row count is a multiple of the result.
    pub const fn strip_rows(inputs: usize) -> usize {
        if inputs <= 3 { PANEL_ROWS } else { 4 * PANEL_ROWS }
    }

    /// Views `bytes` as a matrix. The slice may have any alignment, and may be longer than the
    /// matrix.
    pub fn new(format: Format, cols: usize, bytes: &'a [u8]) -> Self {
        Self { format, cols, bytes }
    }

    /// The length of a row.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The same matrix from row `first` on, which must start a panel.
    pub fn starting_at(self, first: usize) -> Self {
        assert!(first.is_multiple_of(PANEL_ROWS), "row {first} is inside a panel");
        Self { bytes: &self.bytes[self.format.matrix_bytes(first, self.cols)..], ..self }
    }
}

impl Kernels {
    /// Sets `out[t][r]` to row `r` of `matrix` times input `t`, for all of `out`.
    ///
    /// # Panics
    ///
    /// If the widths differ, or the matrix or the inputs have too few rows.
    pub fn matmul(self, matrix: Matrix, inputs: Inputs, mut out: GridMut) {
        assert_eq!(matrix.cols, inputs.cols(), "the matrix and its inputs differ in width");
        let size = matrix.format.panel_bytes(matrix.cols);
        let operands = &mut Operands { bytes: matrix.bytes, size, inputs, out: &mut out };
        match matrix.format {
            Format::F32 => self.tiled::<Floats<4, false>>(operands),
            Format::F16 => self.tiled::<Floats<2, false>>(operands),
            Format::Bf16 => self.tiled::<Floats<2, true>>(operands),
            Format::Q8_0 => self.tiled_or_batch::<blocks::Q8_0, Symmetric<8, 128, 1>>(operands),
            Format::Q4_0 => self.tiled_or_batch::<blocks::Q4_0, Symmetric<4, 8, 1>>(operands),
            Format::Q5_0 => self.tiled_or_batch::<blocks::Q5_0, Symmetric<5, 16, 1>>(operands),
            Format::Q4K => self.tiled_or_batch::<k_blocks::Q4K, Asymmetric<4, 1>>(operands),
            Format::Q6K => self.tiled_or_batch::<k_blocks::Q6K, Symmetric<6, 32, 2>>(operands),
            Format::Q4_1 => self.single_or_batch::<blocks::Q4_1, Asymmetric<4, 1>>(operands),
            Format::Q5_1 => self.single_or_batch::<blocks::Q5_1, Asymmetric<5, 1>>(operands),
            Format::Q2K => self.single_or_batch::<k_blocks::Q2K, Asymmetric<2, 2>>(operands),
            Format::Q3K => self.single_or_batch::<k_blocks::Q3K, Symmetric<4, 8, 2>>(operands),
            Format::Q5K => self.single_or_batch::<k_blocks::Q5K, Asymmetric<5, 1>>(operands),
            Format::Iq4Nl => self.single_or_batch::<blocks::Iq4Nl, Symmetric<8, 128, 1>>(operands),
            Format::Iq4Xs => {
                self.single_or_batch::<k_blocks::Iq4Xs, Symmetric<8, 128, 1>>(operands);
            }
            Format::Mxfp4 => self.single_or_batch::<blocks::Mxfp4, Symmetric<5, 16, 1>>(operands),
            Format::Nvfp4 => self.single_or_batch::<low_bit::Nvfp4, Symmetric<5, 16, 2>>(operands),
            Format::Q1_0 => self.single_or_batch::<low_bit::Q1_0, Symmetric<5, 8, 1>>(operands),
            Format::Q2_0 => self.single_or_batch::<low_bit::Q2_0, Symmetric<5, 8, 1>>(operands),
            Format::Tq2_0 => self.single_or_batch::<low_bit::Tq2_0, Symmetric<5, 8, 1>>(operands),
            Format::Tq1_0 => self.batch::<low_bit::Tq1_0, Symmetric<4, 8, 1>>(operands),
            Format::Iq1S => self.batch::<Coded<Iq1S>, Symmetric<5, 16, 1>>(operands),
            Format::Iq1M => self.batch::<Coded<Iq1M>, Symmetric<5, 16, 2>>(operands),
            Format::Iq2Xxs => self.batch::<Coded<Iq2Xxs>, Symmetric<7, 64, 1>>(operands),
            Format::Iq2Xs => self.batch::<Coded<Iq2Xs>, Symmetric<7, 64, 2>>(operands),
            Format::Iq2S => self.batch::<Coded<Iq2S>, Symmetric<7, 64, 2>>(operands),
            Format::Iq3Xxs => self.batch::<Coded<Iq3Xxs>, Symmetric<7, 64, 1>>(operands),
            Format::Iq3S => self.batch::<Coded<Iq3S>, Symmetric<5, 16, 1>>(operands),
        }
    }

    /// Decodes one row of `matrix` into `out`, as for an embedding.
    pub fn matrix_row(self, matrix: Matrix, row: usize, out: &mut [f32]) {
        /// A length that is a whole number of blocks in every format.
        const RUN: usize = 256;

        let (format, lane) = (matrix.format, row % PANEL_ROWS);
        let panel = &matrix.starting_at(row - lane).bytes[..format.panel_bytes(matrix.cols)];
        let (mut bytes, mut values) = ([0; Format::F32.row_bytes(RUN)], [0.0; RUN]);
        for (part, out) in panel.chunks(format.panel_bytes(RUN)).zip(out.chunks_mut(RUN)) {
            let bytes = &mut bytes[..part.len() / PANEL_ROWS];
            let values = &mut values[..bytes.len() / format.block_bytes() * format.block_len()];
            panel_row(format, part, lane, bytes);
            dequantize(format, bytes, values);
            out.iter_mut().zip(values).for_each(|(out, value)| *out = *value);
        }
    }

    /// For floats, which have nothing to unpack.
    fn tiled<W: Weights>(self, operands: &mut Operands) {
        self.run(tile::Product::<W>(operands, PhantomData));
    }

    /// For the commonest formats, which have tiles for a few tokens.
    fn tiled_or_batch<B: Blocks, F: Staged>(self, operands: &mut Operands) {
        if operands.out.rows() < self.run(batch::Threshold) {
            self.tiled::<B>(operands);
        } else {
            self.batch::<B, F>(operands);
        }
    }

    /// For a format whose only tile is that of one token.
    fn single_or_batch<B: Blocks, F: Staged>(self, operands: &mut Operands) {
        if operands.out.rows() == 1 {
            tile::single::<B>(self, operands);
        } else {
            self.batch::<B, F>(operands);
        }
    }

    fn batch<U: Unpack, F: Staged>(self, operands: &mut Operands) {
        let kernels = if operands.out.rows() == 1 { self.unpaired() } else { self };
        kernels.run(Batch::<U, F>(operands, PhantomData));
    }
}

struct Operands<'a, 'b> {
    bytes: &'a [u8],
    /// The size of a panel.
    size: usize,
    inputs: Inputs<'a>,
    out: &'a mut GridMut<'b>,
}
