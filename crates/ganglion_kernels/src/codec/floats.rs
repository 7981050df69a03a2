//! The float formats, and the half-precision scales of the others.
//!
//! Bytes are little-endian and need not be aligned.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// How many `f16` values are converted at a time, through an aligned buffer on the stack.
const BATCH: usize = 256;

const F16_MAX: f32 = f16::MAX.to_f32_const();

/// Reads the scale at the start of `bytes`.
#[inline(always)]
pub(super) fn read_scale(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Writes `scale` at the start of `bytes`.
#[inline(always)]
pub(super) fn write_scale(scale: f32, bytes: &mut [u8]) {
    bytes[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
}

/// The finite `f16` nearest to `scale`.
#[inline(always)]
pub(super) fn nearest_half(scale: f32) -> f32 {
    f16::from_f32(scale.clamp(-F16_MAX, F16_MAX)).to_f32()
}

/// A finite `f16` close to `scale` that is not noticeably smaller in magnitude.
///
/// A block's scale of scales is often subnormal, where the nearest `f16` can be a third smaller.
#[inline(always)]
pub(super) fn covering_half(scale: f32) -> f32 {
    const HALF_STEP: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() / 2.0;
    nearest_half(scale + HALF_STEP.copysign(scale))
}

pub(super) fn encode_f32(values: &[f32], out: &mut [u8]) {
    for (value, bytes) in values.iter().zip(out.as_chunks_mut().0) {
        *bytes = value.to_le_bytes();
    }
}

pub(super) fn decode_f32(bytes: &[u8], out: &mut [f32]) {
    for (bytes, value) in bytes.as_chunks().0.iter().zip(out) {
        *value = f32::from_le_bytes(*bytes);
    }
}

#[inline(always)]
pub(super) fn encode_bf16(values: &[f32], out: &mut [u8]) {
    for (value, bytes) in values.iter().zip(out.as_chunks_mut().0) {
        *bytes = bf16::from_f32(*value).to_le_bytes();
    }
}

pub(super) fn decode_bf16(bytes: &[u8], out: &mut [f32]) {
    for (bytes, value) in bytes.as_chunks().0.iter().zip(out) {
        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

#[inline(always)]
pub(super) fn encode_f16(values: &[f32], out: &mut [u8]) {
    let mut halves = [f16::ZERO; BATCH];
    for (values, out) in values.chunks(BATCH).zip(out.chunks_mut(2 * BATCH)) {
        let halves = &mut halves[..values.len()];
        halves.convert_from_f32_slice(values);
        for (half, bytes) in halves.iter().zip(out.as_chunks_mut().0) {
            // The bits of an infinity follow those of the largest finite half of its sign.
            *bytes = (half.to_bits() - u16::from(half.is_infinite())).to_le_bytes();
        }
    }
}

pub(super) fn decode_f16(bytes: &[u8], out: &mut [f32]) {
    let mut halves = [f16::ZERO; BATCH];
    for (bytes, out) in bytes.chunks(2 * BATCH).zip(out.chunks_mut(BATCH)) {
        let halves = &mut halves[..out.len()];
        for (bytes, half) in bytes.as_chunks().0.iter().zip(&mut *halves) {
            *half = f16::from_le_bytes(*bytes);
        }
        halves.convert_to_f32_slice(out);
    }
}
