//! Derives values from keys for latent attention, whose cache stores each latent vector once.

use bytemuck::cast;

use super::{
    lines::load_pairs,
    page::{KvFormat, LINE},
};
use crate::simd::{LANES, Simd, unit};

/// A run of lines of 16-bit codes.
pub(super) type Lines = [[[i32; LANES]; 2]; LANES];

/// Transposes a run of `keys` into the same dimensions' `values`.
#[inline(always)]
pub(super) fn transpose<S: Simd>(simd: S, format: KvFormat, keys: &[u8], values: &mut Lines) {
    let dimensions = match format {
        KvFormat::F16 => by_dimension::<S, { 4 * LINE }>(simd, keys),
        KvFormat::Q8 => by_dimension::<S, { 2 * LINE }>(simd, keys),
    };
    for (half, dimensions) in dimensions.as_chunks::<LANES>().0.iter().enumerate() {
        for (quarter, lines) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let mut pieces = [&[0; 16]; LANES];
            for (piece, dimension) in pieces.iter_mut().zip(dimensions) {
                *piece = unit(dimension, 0, quarter);
            }
            for (line, vector) in lines.iter_mut().zip(simd.load_transposed(pieces)) {
                line[half] = cast(vector);
            }
        }
    }
}

/// For each dimension, a vector whose lane `p` pairs the positions `p` and `p + 16`.
#[inline(always)]
fn by_dimension<S: Simd, const BYTES: usize>(simd: S, keys: &[u8]) -> [[u8; 4 * LANES]; LINE] {
    let mut dimensions = [[0; 4 * LANES]; LINE];
    let lines = &keys.as_chunks::<BYTES>().0[..LANES];
    for ([even, odd], line) in dimensions.as_chunks_mut().0.iter_mut().zip(lines) {
        let (front, back) = (load_pairs(simd, line, 0), load_pairs(simd, line, 1));
        *even = cast(simd.select(0xffff, front, simd.shift_left(back, 16)));
        *odd = cast(simd.select(0xffff, simd.shift_right(front, 16), back));
    }
    dimensions
}
