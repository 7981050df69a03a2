//! A matrix product's inputs: rows of activations, as floats and rounded to eight bits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Kernels,
    math::{ROUNDER, largest_magnitude},
};

/// 32 activations quantized to signed bytes, with the sums needed to correct for a weight format's
/// zero point and minimum.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// The codes, four to an element.
    pub(crate) quads: [i32; 8],
    pub(crate) scale: f32,
    /// The sum of the rounded activations, negated.
    pub(crate) negated_sum: f32,
    /// -8 times the sum of the codes.
    pub(crate) offset: i32,
    /// The same as `offset`, for each half of the codes.
    pub(crate) half_offsets: [i32; 2],
}

impl InputBlock {
    /// The number of activations in a block.
    pub const LEN: usize = 32;

    /// The number of whole blocks in a row of `cols` activations. Only rows that multiply float
    /// weights leave a remainder.
    pub const fn count(cols: usize) -> usize {
        cols / Self::LEN
    }

    /// The sum of one of `groups` equal parts of the rounded activations, negated.
    #[inline(always)]
    pub(crate) fn negated_sum_of(&self, group: usize, groups: usize) -> f32 {
        if groups == 1 {
            self.negated_sum
        } else {
            self.scale * (self.half_offsets[group] >> 3) as f32
        }
    }

    #[inline(always)]
    fn new(values: &[f32; Self::LEN]) -> Self {
        let largest = largest_magnitude(values);
        let factor = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
        let mut codes = [0_i8; Self::LEN];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * factor + ROUNDER).to_bits() as i8;
        }
        let sum_of = |codes: &[i8]| codes.iter().map(|&code| i32::from(code)).sum::<i32>();
        let (half, sum, scale) = (sum_of(&codes[..16]), sum_of(&codes), largest / 127.0);
        Self {
            quads: bytemuck::cast(codes),
            scale,
            negated_sum: -scale * sum as f32,
            offset: -8 * sum,
            half_offsets: [-8 * half, -8 * (sum - half)],
        }
    }
}

impl Kernels {
    /// Rounds a row of activations to eight bits, with a scale for every 32.
    pub fn round_inputs(self, values: &[f32], blocks: &mut [InputBlock]) {
        self.vectorized(
            #[inline(always)]
            || {
                for (block, values) in blocks.iter_mut().zip(values.as_chunks().0) {
                    *block = InputBlock::new(values);
                }
            },
        );
    }
}

/// The input rows of a matrix product. Float weights read the float values, and quantized weights
/// read the 8-bit blocks.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    values: &'a [f32],
    blocks: &'a [InputBlock],
    cols: usize,
    rows: Rows<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Rows<'a> {
    From(usize),
    Picked(&'a [u32]),
}

impl<'a> Inputs<'a> {
    /// Takes rows of `cols` values, and the `blocks` that [`Kernels::round_inputs`] made from them.
    pub fn new(values: &'a [f32], blocks: &'a [InputBlock], cols: usize) -> Self {
        Self { values, blocks, cols, rows: Rows::From(0) }
    }

    /// The buffer's rows from `first` on.
    pub fn starting_at(self, first: usize) -> Self {
        Self { rows: Rows::From(first), ..self }
    }

    /// The buffer's rows with these indices.
    pub fn picked(self, rows: &'a [u32]) -> Self {
        Self { rows: Rows::Picked(rows), ..self }
    }

    pub(crate) fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub(crate) fn values(&self, row: usize) -> &'a [f32] {
        &self.values[self.span(row, self.cols)]
    }

    #[inline(always)]
    pub(crate) fn blocks(&self, row: usize) -> &'a [InputBlock] {
        &self.blocks[self.span(row, InputBlock::count(self.cols))]
    }

    #[inline(always)]
    fn span(&self, row: usize, width: usize) -> Range<usize> {
        let row = match self.rows {
            Rows::From(first) => first + row,
            Rows::Picked(rows) => rows[row] as usize,
        };
        row * width..(row + 1) * width
    }
}
