//! Floats to GGUF blocks, and back.
//!
//! Decoding is fixed by the formats. Encoding is a search: any scale gives a valid block, and the
//! best is seldom the one that just reaches the largest weight. Eight groups of weights are
//! searched at once, one to a lane, with nothing but IEEE arithmetic in a fixed order, so every CPU
//! writes the same bytes.

mod codebook;
mod floats;
mod groups;
mod lanes;
mod levels;
mod low_bit;
mod q2_k;
mod q3_k;
mod q4_k;
mod q6_k;
mod simple;

pub(crate) use levels::{FP4_LEVELS, IQ4_LEVELS, e4m3_magnitude};
pub(crate) use low_bit::{TRIT_RUNS, first_trit};

use crate::{
    Format,
    codebook::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs},
};

/// Encodes `values` as whole blocks of `format`, in GGUF's byte layout.
///
/// Each block depends on its own values alone. Values beyond the range of F16 or of a quantized
/// format saturate, and a quantized format reads NaN as zero.
///
/// # Panics
///
/// If `format` is not [writable](Format::is_writable), or `values` and `out` are not the same whole
/// number of blocks.
pub fn quantize(format: Format, values: &[f32], out: &mut [u8]) {
    assert_same_blocks(format, values, out);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[expect(unsafe_code, reason = "the instruction set is chosen at run time")]
        // SAFETY: the CPU has AVX2.
        return unsafe { encode_with_avx2(format, values, out) };
    }
    encode(format, values, out);
}

/// Decodes whole blocks of `format`, in GGUF's byte layout, exactly as GGUF's reference does.
///
/// # Panics
///
/// If `bytes` and `out` are not the same whole number of blocks.
pub fn dequantize(format: Format, bytes: &[u8], out: &mut [f32]) {
    assert_same_blocks(format, out, bytes);
    match format {
        Format::F32 => floats::decode_f32(bytes, out),
        Format::F16 => floats::decode_f16(bytes, out),
        Format::Bf16 => floats::decode_bf16(bytes, out),
        Format::Q8_0 => simple::decode::<simple::Q8>(bytes, out),
        Format::Q4_0 => simple::decode::<simple::Q4>(bytes, out),
        Format::Q5_0 => simple::decode::<simple::Q5>(bytes, out),
        Format::Q4_1 => simple::decode_with_minimum::<simple::Q4>(bytes, out),
        Format::Q5_1 => simple::decode_with_minimum::<simple::Q5>(bytes, out),
        Format::Q2K => q2_k::decode(bytes, out),
        Format::Q3K => q3_k::decode(bytes, out),
        Format::Q4K => q4_k::decode::<0>(bytes, out),
        Format::Q5K => q4_k::decode::<32>(bytes, out),
        Format::Q6K => q6_k::decode(bytes, out),
        Format::Iq4Nl => levels::decode_iq4_nl(bytes, out),
        Format::Iq4Xs => levels::decode_iq4_xs(bytes, out),
        Format::Mxfp4 => levels::decode_mxfp4(bytes, out),
        Format::Iq1S => codebook::decode::<Iq1S>(bytes, out),
        Format::Iq1M => codebook::decode::<Iq1M>(bytes, out),
        Format::Iq2Xxs => codebook::decode::<Iq2Xxs>(bytes, out),
        Format::Iq2Xs => codebook::decode::<Iq2Xs>(bytes, out),
        Format::Iq2S => codebook::decode::<Iq2S>(bytes, out),
        Format::Iq3Xxs => codebook::decode::<Iq3Xxs>(bytes, out),
        Format::Iq3S => codebook::decode::<Iq3S>(bytes, out),
        Format::Q1_0 => low_bit::decode_q1_0(bytes, out),
        Format::Q2_0 => low_bit::decode_q2_0(bytes, out),
        Format::Tq1_0 => low_bit::decode_tq1_0(bytes, out),
        Format::Tq2_0 => low_bit::decode_tq2_0(bytes, out),
        Format::Nvfp4 => levels::decode_nvfp4(bytes, out),
    }
}

/// Inlined, as is all the arithmetic below it, so that it takes on its caller's instruction set.
#[inline(always)]
fn encode(format: Format, values: &[f32], out: &mut [u8]) {
    match format {
        Format::F32 => floats::encode_f32(values, out),
        Format::F16 => floats::encode_f16(values, out),
        Format::Bf16 => floats::encode_bf16(values, out),
        Format::Q8_0 => simple::encode::<simple::Q8>(values, out),
        Format::Q4_0 => simple::encode::<simple::Q4>(values, out),
        Format::Q5_0 => simple::encode::<simple::Q5>(values, out),
        Format::Q4K => q4_k::encode(values, out),
        Format::Q6K => q6_k::encode(values, out),
        _ => panic!("{format} can be read, but not written"),
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn encode_with_avx2(format: Format, values: &[f32], out: &mut [u8]) {
    encode(format, values, out);
}

fn assert_same_blocks(format: Format, values: &[f32], bytes: &[u8]) {
    assert!(
        values.len().is_multiple_of(format.block_len())
            && bytes.len() == format.row_bytes(values.len()),
        "{} weights and {} bytes are not the same whole blocks of {format}",
        values.len(),
        bytes.len(),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_writes_the_same_bytes() {
        let values: Vec<f32> = (0..8192).map(|i| (i as f32).powi(2).sin().powi(3)).collect();
        for &format in Format::ALL.iter().filter(|format| format.is_writable()) {
            let mut portable = vec![0; format.row_bytes(values.len())];
            let mut native = portable.clone();
            encode(format, &values, &mut portable);
            quantize(format, &values, &mut native);
            assert_eq!(portable, native, "{format}");
        }
    }
}
