//! Decoding is checked against llama.cpp's, and encoding by what then survives decoding.

#[path = "common/blocks.rs"]
mod blocks;

use blocks::{asset, decode, quantized_formats};
use ganglion_kernels::{Format, quantize};

fn quantizers() -> impl Iterator<Item = Format> {
    quantized_formats().filter(|format| format.is_writable())
}

fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; format.row_bytes(values.len())];
    quantize(format, values, &mut bytes);
    bytes
}

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    decode(format, &encode(format, values))
}

/// The squared error of a round trip, as a share of the values' own squares.
fn loss(format: Format, values: &[f32]) -> f32 {
    let decoded = round_trip(format, values);
    let error: f32 = values.iter().zip(decoded).map(|(x, y)| (x - y).powi(2)).sum();
    error / values.iter().map(|x| x * x).sum::<f32>()
}

/// Bell-shaped values with a standard deviation of `spread`: each is a sum of eight random bytes.
fn weights(len: usize, spread: f32) -> Vec<f32> {
    let mut state = 1_u64;
    let draw = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state.to_le_bytes().map(f32::from).iter().sum::<f32>() - 1020.0) / 209.0 * spread
    };
    std::iter::repeat_with(draw).take(len).collect()
}

#[test]
fn blocks_decode_bit_for_bit_as_llama_cpp_decodes_them() {
    for format in quantized_formats() {
        let values = decode(format, &asset(format, "bytes")[..format.row_bytes(512)]);
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        assert!(bytes == asset(format, "values"), "{format}");
    }
}

#[test]
fn any_bytes_decode_as_llama_cpp_decodes_them() {
    // The noise of `scripts/tiny/blocks.py`. It has every point of a codebook, and every kind of scale.
    const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
    let noise = |index: usize| {
        let mixed = (index as u64).wrapping_mul(FACTOR);
        ((mixed ^ mixed >> 31).wrapping_mul(FACTOR) >> 56) as u8
    };
    for format in quantized_formats() {
        let bytes: Vec<u8> = (0..2048 * format.block_bytes()).map(noise).collect();
        let bits = |value: f32| if value.is_nan() { [0xff; 4] } else { value.to_le_bytes() };
        let values: Vec<u8> = decode(format, &bytes).into_iter().flat_map(bits).collect();
        assert_eq!(crc32fast::hash(&values).to_le_bytes(), *asset(format, "checksum"), "{format}");
    }
}

#[test]
fn quantizing_loses_less_than_llama_cpp_does() {
    // What `ggml_quantize_chunk` loses on the same values, without an importance matrix.
    let rivals = [
        (Format::Q8_0, 2.730e-5),
        (Format::Q4_0, 7.058e-3),
        (Format::Q5_0, 1.738e-3),
        (Format::Q4K, 4.931e-3),
        (Format::Q6K, 3.063e-4),
    ];
    let values = weights(1 << 16, 0.02);
    for (format, rival) in rivals {
        let loss = loss(format, &values);
        assert!(loss < rival, "{format} loses {loss}");
    }
}

#[test]
fn small_weights_keep_their_precision_when_scales_are_subnormal() {
    for format in quantizers() {
        let [small, ordinary] = [1e-4, 1.0].map(|spread| loss(format, &weights(4096, spread)));
        assert!(small < 1.5 * ordinary, "{format} loses {small} against {ordinary}");
    }
}

#[test]
fn constant_blocks_survive() {
    for format in quantizers() {
        assert_eq!(round_trip(format, &[0.0; 256]), [0.0; 256], "{format}");
        for value in [0.3, -0.3] {
            assert!(loss(format, &[value; 256]) < 1e-6, "{format} of {value}");
        }
    }
}

#[test]
fn extreme_values_give_finite_weights_of_the_same_sign() {
    let magnitudes = [1e-44, 1e-30, 1e-19, 1e-9, 1e7, 1e20, f32::MAX, f32::INFINITY, f32::NAN];
    for format in quantizers() {
        for extreme in magnitudes.into_iter().flat_map(|x| [x, -x]) {
            let mut among_others = weights(256, 1.0);
            among_others[77] = extreme;
            for values in [vec![extreme; 256], weights(256, extreme), among_others] {
                let decoded = round_trip(format, &values);
                assert!(decoded.iter().all(|x| x.is_finite()), "{format} of {extreme}");
                if values[77].abs() > 1e6 {
                    assert!(decoded[77] * values[77] > 0.0, "{format} of {extreme}");
                }
            }
        }
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    for &format in Format::ALL.iter().filter(|format| format.is_writable()) {
        let values = weights(301 * format.block_len(), 1.0);
        let apart = values.chunks(format.block_len()).flat_map(|block| encode(format, block));
        assert!(apart.eq(encode(format, &values)), "{format}");
    }
}

#[test]
fn floats_are_little_endian_at_any_alignment() {
    let cases: [(Format, &[u8]); 3] = [
        (Format::F32, &[0, 0, 0x80, 0x3f, 0, 0, 0x20, 0xc0]),
        (Format::F16, &[0, 0x3c, 0, 0xc1]),
        (Format::Bf16, &[0x80, 0x3f, 0x20, 0xc0]),
    ];
    let values = [1.0, -2.5].repeat(300);
    for (format, pair) in cases {
        let shifted = [vec![0], pair.repeat(300)].concat();
        assert_eq!(encode(format, &values), shifted[1..], "{format}");
        assert_eq!(decode(format, &shifted[1..]), values, "{format}");
    }
}

#[test]
fn halves_round_to_the_nearest_even() {
    assert_eq!(round_trip(Format::F16, &[2049.0, 2049.5, 2051.0]), [2048.0, 2050.0, 2052.0]);
    assert_eq!(round_trip(Format::Bf16, &[257.0, 257.5, 259.0]), [256.0, 258.0, 260.0]);
}

#[test]
fn f16_saturates_instead_of_overflowing() {
    let decoded = round_trip(Format::F16, &[65520.0, -1e9, f32::INFINITY]);
    assert_eq!(decoded, [65504.0, -65504.0, 65504.0]);
}

#[test]
#[should_panic(expected = "not the same whole blocks of Q4_0")]
fn part_of_a_block_is_refused() {
    quantize(Format::Q4_0, &[0.0; 40], &mut [0; 18]);
}

#[test]
#[should_panic(expected = "MXFP4 can be read, but not written")]
fn a_format_without_a_quantizer_is_refused() {
    quantize(Format::Mxfp4, &[0.0; 32], &mut [0; 17]);
}
