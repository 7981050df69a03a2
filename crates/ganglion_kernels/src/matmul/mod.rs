//! Matrix products, for one token or many.
//!
//! A product is cut into tiles of a panel or two by a few tokens, whose sums stay in registers.
//! The tiling decides how fast an output is computed, never what it is.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

pub(crate) mod blocks;
mod codebook;
pub(crate) mod float;
mod k_blocks;
mod quantized;
mod staged;
mod unpacked;

use std::marker::PhantomData;

use codebook::Coded;
use float::Floats;
use staged::{Centred, Raised};

use crate::{
    Format, GridMut, Inputs, Kernels, PANEL_ROWS,
    codebook::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs},
    dequantize, panel_row,
    simd::{Kernel, Simd},
};

/// How far ahead of a single panel's stream to prefetch, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

/// Weights laid out in panels.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    format: Format,
    cols: usize,
    bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// Strips whose height is a multiple of this are computed at full speed.
    pub const STRIP_ROWS: usize = 2 * PANEL_ROWS;

    /// The matrix that starts at `bytes`, which may be at any alignment and run on past its end.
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

/// The code for one [`Format`].
trait Weights {
    /// Whether weights and inputs are multiplied as floats.
    const FLOAT: bool;

    /// Computes the whole product, if there is a faster way than tiles, and says whether it did.
    #[inline(always)]
    fn try_batch<S: Simd>(_simd: S, _operands: &mut Operands) -> bool {
        false
    }

    /// `P` panels times the `T` inputs from `first`, prefetching as many bytes from `ahead`.
    fn product<S: Simd, const P: usize, const T: usize>(
        simd: S,
        panels: [&[u8]; P],
        inputs: &Inputs,
        first: usize,
        ahead: *const u8,
    ) -> [[S::Floats; P]; T];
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
            Format::Q8_0 => self.tiled::<blocks::Q8_0>(operands),
            Format::Q4_0 => self.tiled::<blocks::Q4_0>(operands),
            Format::Q5_0 => self.tiled::<blocks::Q5_0>(operands),
            Format::Q4K => self.tiled::<k_blocks::Q4K>(operands),
            Format::Q6K => self.tiled::<k_blocks::Q6K>(operands),
            Format::Q4_1 => self.single_or_staged::<blocks::Q4_1, Raised<5, 1>>(operands),
            Format::Q5_1 => self.single_or_staged::<blocks::Q5_1, Raised<5, 1>>(operands),
            Format::Q2K => self.single_or_staged::<k_blocks::Q2K, Raised<2, 2>>(operands),
            Format::Q3K => self.single_or_staged::<k_blocks::Q3K, Centred<4, 2>>(operands),
            Format::Q5K => self.single_or_staged::<k_blocks::Q5K, Raised<5, 1>>(operands),
            Format::Iq4Nl => self.single_or_staged::<blocks::Iq4Nl, Centred<8, 1>>(operands),
            Format::Iq4Xs => self.single_or_staged::<k_blocks::Iq4Xs, Centred<8, 1>>(operands),
            Format::Mxfp4 => self.single_or_staged::<blocks::Mxfp4, Centred<5, 1>>(operands),
            Format::Iq1S => self.staged::<Coded<Iq1S>, Centred<5, 1>>(operands),
            Format::Iq1M => self.staged::<Coded<Iq1M>, Centred<7, 2>>(operands),
            Format::Iq2Xxs => self.staged::<Coded<Iq2Xxs>, Centred<7, 1>>(operands),
            Format::Iq2Xs => self.staged::<Coded<Iq2Xs>, Centred<7, 2>>(operands),
            Format::Iq2S => self.staged::<Coded<Iq2S>, Centred<7, 2>>(operands),
            Format::Iq3Xxs => self.staged::<Coded<Iq3Xxs>, Centred<7, 1>>(operands),
            Format::Iq3S => self.staged::<Coded<Iq3S>, Centred<5, 1>>(operands),
        }
    }

    /// Decodes one row of `matrix` into `out`, as for an embedding.
    pub fn matrix_row(self, matrix: Matrix, row: usize, out: &mut [f32]) {
        /// Whole blocks of every format.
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

    /// For a format that has tiles of every shape.
    fn tiled<W: Weights>(self, operands: &mut Operands) {
        self.run(Product::<W>(operands, PhantomData));
    }
}

struct Operands<'a, 'b> {
    bytes: &'a [u8],
    /// The size of a panel.
    size: usize,
    inputs: Inputs<'a>,
    out: &'a mut GridMut<'b>,
}

struct Product<'r, 'a, 'b, W>(&'r mut Operands<'a, 'b>, PhantomData<W>);

impl<W: Weights> Kernel for Product<'_, '_, '_, W> {
    type Output = ();
    const DOTS: bool = !W::FLOAT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(operands, _) = self;
        if W::try_batch(simd, operands) {
            return;
        }
        let most = most_tokens::<S, W>();
        let (tokens, panels) = (operands.out.rows(), operands.out.cols().div_ceil(PANEL_ROWS));
        // A few tokens wait on memory, which is fastest as one stream. More wait on arithmetic.
        let paired = S::PAIRS && tokens > 3;
        for panel in (0..panels).step_by(if paired { 2 } else { 1 }) {
            let mut first = 0;
            while first < tokens {
                // Tiles of even size, so that none is left with a single token.
                let left = tokens - first;
                let count = if left >= 2 * most {
                    most
                } else if left > most {
                    left.div_ceil(2)
                } else {
                    left
                };
                let at = (panel, first);
                match (count, paired) {
                    (1, _) => tile::<S, W, 1, 1>(simd, operands, at),
                    (2, _) => tile::<S, W, 1, 2>(simd, operands, at),
                    (3, false) => tile::<S, W, 1, 3>(simd, operands, at),
                    (4, false) => tile::<S, W, 1, 4>(simd, operands, at),
                    (5, false) => tile::<S, W, 1, 5>(simd, operands, at),
                    (_, false) => tile::<S, W, 1, 6>(simd, operands, at),
                    (3, true) => tile::<S, W, 2, 3>(simd, operands, at),
                    (4, true) => tile::<S, W, 2, 4>(simd, operands, at),
                    (5, true) => tile::<S, W, 2, 5>(simd, operands, at),
                    (_, true) => tile::<S, W, 2, 6>(simd, operands, at),
                }
                first += count;
            }
        }
    }
}

/// The number of tokens in the largest tile.
const fn most_tokens<S: Simd, W: Weights>() -> usize {
    if W::FLOAT { S::FLOAT_TOKENS } else { S::TOKENS }
}

/// Computes a tile. Shapes that an instruction set never asks for are not compiled for it.
#[inline(always)]
fn tile<S: Simd, W: Weights, const P: usize, const T: usize>(
    simd: S,
    operands: &mut Operands,
    at: (usize, usize),
) {
    if const { T <= most_tokens::<S, W>() && if P == 2 { S::PAIRS } else { T <= 3 || !S::PAIRS } } {
        simd.run(Tile::<W, P, T> { operands, at, weights: PhantomData });
    } else {
        unreachable!("no tile has {P} panels and {T} tokens");
    }
}

struct Tile<'r, 'a, 'b, W, const P: usize, const T: usize> {
    operands: &'r mut Operands<'a, 'b>,
    /// The first panel and the first token.
    at: (usize, usize),
    weights: PhantomData<W>,
}

impl<W: Weights, const P: usize, const T: usize> Kernel for Tile<'_, '_, '_, W, P, T> {
    type Output = ();
    const DOTS: bool = !W::FLOAT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (Operands { bytes, size, inputs, out }, (panel, first)) = (self.operands, self.at);
        // A pair that hangs over the edge computes the last panel twice.
        let last = (out.cols() - 1) / PANEL_ROWS;
        let mut panels: [&[u8]; P] = [&[]; P];
        for p in 0..P {
            panels[p] = &bytes[(panel + p).min(last) * *size..][..*size];
        }
        let ahead =
            panels[0].as_ptr().wrapping_add(if P == 1 { PREFETCH_DISTANCE } else { P * *size });
        let totals = W::product::<S, P, T>(simd, panels, inputs, first, ahead);
        for t in 0..T {
            let row = out.row(first + t);
            for p in 0..P {
                let values = simd.store(totals[t][p]);
                store(values, row.get_mut((panel + p) * PANEL_ROWS..).unwrap_or_default());
            }
        }
    }
}

/// Reads a panel's outputs, with zeros past the end of `out`.
#[inline(always)]
fn load(out: &[f32]) -> [f32; PANEL_ROWS] {
    out.first_chunk().copied().unwrap_or_else(|| load_part(out))
}

#[cold]
#[inline(never)]
fn load_part(part: &[f32]) -> [f32; PANEL_ROWS] {
    std::array::from_fn(|lane| part.get(lane).copied().unwrap_or(0.0))
}

/// Writes as much of a panel's outputs as `out` has room for.
#[inline(always)]
fn store(values: [f32; PANEL_ROWS], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = values,
        None => store_part(values, out),
    }
}

#[cold]
#[inline(never)]
fn store_part(values: [f32; PANEL_ROWS], out: &mut [f32]) {
    out.copy_from_slice(&values[..out.len()]);
}

/// Prefetches `bytes` from `address` for a tile of `T` tokens, and returns their end.
#[inline(always)]
fn prefetch<S: Simd, const T: usize>(simd: S, address: *const u8, bytes: usize) -> *const u8 {
    for line in 0..bytes.div_ceil(64) {
        // A tile of one token is the only one of its panel.
        simd.prefetch(address.wrapping_add(64 * line), T == 1);
    }
    address.wrapping_add(bytes)
}
