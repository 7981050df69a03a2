//! Products straight from the weights as they are stored.
//!
//! A tile is a panel or two by a few tokens, whose sums stay in registers from the first column to
//! the last.

use std::marker::PhantomData;

use super::Operands;
use crate::{
    Inputs, Kernels, PANEL_ROWS,
    simd::{Kernel, Simd},
};

/// How far ahead of a single panel's stream to prefetch, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

/// The code for one [`Format`](crate::Format).
pub(super) trait Weights {
    /// Whether weights and inputs are multiplied as floats.
    const FLOAT: bool;

    /// `P` panels times the `T` inputs from `first`, prefetching as many bytes from `ahead`.
    fn product<S: Simd, const P: usize, const T: usize>(
        simd: S,
        panels: [&[u8]; P],
        inputs: &Inputs,
        first: usize,
        ahead: *const u8,
    ) -> [[S::Floats; P]; T];
}

pub(super) struct Product<'r, 'a, 'b, W>(pub &'r mut Operands<'a, 'b>, pub PhantomData<W>);

impl<W: Weights> Kernel for Product<'_, '_, '_, W> {
    type Output = ();
    const DOTS: bool = !W::FLOAT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(operands, _) = self;
        let most = most_tokens::<S, W>();
        let (tokens, panels) = (operands.out.rows(), operands.out.cols().div_ceil(PANEL_ROWS));
        // With few tokens memory is the limit, and one stream is fastest. With more, arithmetic is.
        let paired = pairs::<S, W>() && tokens > 3;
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

/// Whether a tile can have two panels. Quantized weights use the batch path for that many tokens.
const fn pairs<S: Simd, W: Weights>() -> bool {
    W::FLOAT && S::PAIRS
}

/// Computes a tile. Shapes that an instruction set never asks for are not compiled for it.
#[inline(always)]
fn tile<S: Simd, W: Weights, const P: usize, const T: usize>(
    simd: S,
    operands: &mut Operands,
    at: (usize, usize),
) {
    if const { T <= most_tokens::<S, W>() && if pairs::<S, W>() { P == 2 || T <= 3 } else { P == 1 } }
    {
        simd.run(Tile::<W, P, T> { operands, at, weights: PhantomData });
    } else {
        unreachable!("no tile has {P} panels and {T} tokens");
    }
}

/// The product for one token.
pub(super) fn single<W: Weights>(kernels: Kernels, operands: &mut Operands) {
    for panel in 0..operands.out.cols().div_ceil(PANEL_ROWS) {
        kernels.run(Tile::<W, 1, 1> { operands, at: (panel, 0), weights: PhantomData });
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

/// Prefetches `bytes` from `address` for a tile of `T` tokens, and returns their end.
#[inline(always)]
pub(super) fn prefetch<S: Simd, const T: usize>(
    simd: S,
    address: *const u8,
    bytes: usize,
) -> *const u8 {
    for line in 0..bytes.div_ceil(64) {
        // With one token, no other tile will read this panel.
        simd.prefetch(address.wrapping_add(64 * line), T == 1);
    }
    address.wrapping_add(bytes)
}

/// Writes as much of a panel's outputs as `out` has room for.
#[inline(always)]
pub(super) fn store(values: [f32; PANEL_ROWS], out: &mut [f32]) {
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
