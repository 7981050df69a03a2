//! `Q8_0`, `Q4_0` and `Q5_0`: a half-precision scale, then 32 signed codes.
//!
//! The three differ only in the range of their codes and in how they store them. `Q4_1` and `Q5_1`
//! count the same codes up from a minimum, which is a second `f16` after the scale.

use super::floats::{nearest_half, read_scale, write_scale};
use super::groups::{Codes, Groups, spread};
use super::lanes::{LANES, Lanes};
use crate::Format;

const LEN: usize = 32;

/// A format whose weights are `scale * code`.
pub(super) trait Simple {
    const FORMAT: Format;
    const CODES: Codes;
    /// The codes to try a block's extreme weight on.
    const REACHES: &[f32];

    /// Stores `codes`, which are counted from the least.
    fn pack(codes: &[u8; LEN], bytes: &mut [u8]);

    /// The signed code of weight `i`.
    fn code(bytes: &[u8], i: usize) -> i8;
}

/// A signed byte for each weight.
pub(super) struct Q8;

impl Simple for Q8 {
    const FORMAT: Format = Format::Q8_0;
    // Kernels that negate a code cannot take -128.
    const CODES: Codes = (-127.0, 127.0);
    const REACHES: &[f32] = &spread::<8>(127.0, 120.0);

    #[inline(always)]
    fn pack(codes: &[u8; LEN], bytes: &mut [u8]) {
        for (code, byte) in codes.iter().zip(bytes) {
            *byte = code.wrapping_sub(127);
        }
    }

    #[inline(always)]
    fn code(bytes: &[u8], i: usize) -> i8 {
        bytes[i].cast_signed()
    }
}

/// The first 16 weights in the low nibbles of 16 bytes, and the rest in the high ones.
pub(super) struct Q4;

impl Simple for Q4 {
    const FORMAT: Format = Format::Q4_0;
    const CODES: Codes = (-8.0, 7.0);
    const REACHES: &[f32] = &spread::<17>(-7.0, -9.0);

    #[inline(always)]
    fn pack(codes: &[u8; LEN], bytes: &mut [u8]) {
        for (i, byte) in bytes[..16].iter_mut().enumerate() {
            *byte = codes[i] & 15 | codes[i + 16] << 4;
        }
    }

    #[inline(always)]
    fn code(bytes: &[u8], i: usize) -> i8 {
        (bytes[i % 16] >> (i / 16 * 4) & 15).cast_signed() - 8
    }
}

/// A bit for each weight, worth 16, then the nibbles of [`Q4`].
pub(super) struct Q5;

impl Simple for Q5 {
    const FORMAT: Format = Format::Q5_0;
    const CODES: Codes = (-16.0, 15.0);
    const REACHES: &[f32] = &spread::<25>(-13.5, -17.1);

    #[inline(always)]
    fn pack(codes: &[u8; LEN], bytes: &mut [u8]) {
        let fifth_bits = (0..LEN).fold(0, |bits, i| bits | u32::from(codes[i] >> 4) << i);
        bytes[..4].copy_from_slice(&fifth_bits.to_le_bytes());
        Q4::pack(codes, &mut bytes[4..]);
    }

    #[inline(always)]
    fn code(bytes: &[u8], i: usize) -> i8 {
        let fifth_bit = (bytes[i / 8] >> (i % 8) & 1).cast_signed();
        Q4::code(&bytes[4..], i) - 8 + 16 * fifth_bit
    }
}

#[inline(always)]
pub(super) fn encode<F: Simple>(values: &[f32], out: &mut [u8]) {
    let size = F::FORMAT.block_bytes();
    for (values, blocks) in values.chunks(LANES * LEN).zip(out.chunks_mut(LANES * size)) {
        let groups = Groups::<LEN>::new(values);
        let scales = groups.best_scale(F::CODES, F::REACHES).map(nearest_half);
        let codes = groups.codes(scales, Lanes::ZERO, F::CODES);
        for (lane, block) in blocks.chunks_exact_mut(size).enumerate() {
            write_scale(scales.0[lane], block);
            F::pack(&codes[lane], &mut block[2..]);
        }
    }
}

pub(super) fn decode<F: Simple>(bytes: &[u8], out: &mut [f32]) {
    let blocks = bytes.chunks_exact(F::FORMAT.block_bytes());
    for (block, out) in blocks.zip(out.as_chunks_mut::<LEN>().0) {
        let scale = read_scale(block);
        for (i, value) in out.iter_mut().enumerate() {
            *value = scale * f32::from(F::code(&block[2..], i));
        }
    }
}

pub(super) fn decode_with_minimum<F: Simple>(bytes: &[u8], out: &mut [f32]) {
    let blocks = bytes.chunks_exact(F::FORMAT.block_bytes() + 2);
    for (block, out) in blocks.zip(out.as_chunks_mut::<LEN>().0) {
        let (scale, minimum) = (read_scale(block), read_scale(&block[2..]));
        for (i, value) in out.iter_mut().enumerate() {
            *value = scale * (f32::from(F::code(&block[4..], i)) - F::CODES.0) + minimum;
        }
    }
}
