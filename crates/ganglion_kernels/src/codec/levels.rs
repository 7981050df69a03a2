//! `IQ4_NL`, `IQ4_XS`, `MXFP4` and `NVFP4`: nibbles that each choose one of 16 levels.
//!
//! A group has its first half in the low nibbles of its bytes, and the rest in the high ones.

use super::floats::read_scale;
use crate::Format;

const GROUP: usize = 32;

/// The levels of both `IQ4` formats, which ggml defines as `kvalues_iq4nl`.
pub(crate) const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the floats with a sign, two bits of exponent and one of mantissa.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A block is an `f16` scale, then the nibbles.
pub(super) fn decode_iq4_nl(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in
        bytes.chunks_exact(Format::Iq4Nl.block_bytes()).zip(out.as_chunks_mut::<GROUP>().0)
    {
        decode_group(&IQ4_LEVELS, read_scale(block), &block[2..], out);
    }
}

/// A block is an `f16` unit, the upper two bits of eight scales that count from -32 units, the
/// scales' low nibbles, and each group's codes.
pub(super) fn decode_iq4_xs(bytes: &[u8], out: &mut [f32]) {
    let blocks = bytes.chunks_exact(Format::Iq4Xs.block_bytes());
    for (block, out) in blocks.zip(out.chunks_exact_mut(Format::Iq4Xs.block_len())) {
        let unit = read_scale(block);
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
            let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
            let scale = unit * (f32::from(low | high << 4) - 32.0);
            decode_group(&IQ4_LEVELS, scale, &block[8 + 16 * group..], out);
        }
    }
}

/// A block is an exponent with a bias of 127, then the nibbles.
pub(super) fn decode_mxfp4(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in
        bytes.chunks_exact(Format::Mxfp4.block_bytes()).zip(out.as_chunks_mut::<GROUP>().0)
    {
        // Halved, as the levels are doubled. The least two are subnormal in an `f32`.
        let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
        decode_group(&FP4_LEVELS, scale, &block[1..], out);
    }
}

/// A block is four scales, each a float with four bits of exponent and three of mantissa, then
/// their groups' nibbles.
pub(super) fn decode_nvfp4(bytes: &[u8], out: &mut [f32]) {
    let blocks = bytes.chunks_exact(Format::Nvfp4.block_bytes());
    for (block, out) in blocks.zip(out.chunks_exact_mut(Format::Nvfp4.block_len())) {
        for (group, out) in out.as_chunks_mut::<{ GROUP / 2 }>().0.iter_mut().enumerate() {
            let bits = e4m3_magnitude(block[group]);
            let significand = bits & 7 | u8::from(bits >= 8) << 3;
            // The least is 2⁻⁹, and is halved, as the levels are doubled.
            let scale = f32::from(significand) * f32::from(1_u16 << (bits >> 3).max(1)) / 2048.0;
            decode_group(&FP4_LEVELS, scale, &block[4 + 8 * group..], out);
        }
    }
}

/// An `NVFP4` scale as ggml reads it: without its sign, and with zero for the NaN.
#[inline(always)]
pub(crate) const fn e4m3_magnitude(bits: u8) -> u8 {
    if bits == 0x7f { 0 } else { bits & 0x7f }
}

fn decode_group<const N: usize>(levels: &[i8; 16], scale: f32, nibbles: &[u8], out: &mut [f32; N]) {
    for (i, pair) in nibbles[..N / 2].iter().enumerate() {
        out[i] = scale * f32::from(levels[usize::from(pair & 15)]);
        out[i + N / 2] = scale * f32::from(levels[usize::from(pair >> 4)]);
    }
}
