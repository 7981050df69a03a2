//! `Q1_0`, `Q2_0`, `TQ1_0` and `TQ2_0`: codes of one or two bits, with one scale for a block.

use super::{floats::read_scale, q2_k::two_bits};
use crate::Format;

/// The runs of bytes in a `TQ1_0` block: each one's length, and how many weights a byte holds. A run
/// has the first weights of all its bytes, then the second ones, and so on.
pub(crate) const TRIT_RUNS: [(usize, usize); 3] = [(32, 5), (16, 5), (4, 4)];

/// A byte of `TQ1_0` is a fraction, in 256ths, whose ternary digits are codes. This is its first.
/// Tripling the byte, and wrapping, brings up the next.
#[inline(always)]
pub(crate) const fn first_trit(byte: u8) -> u8 {
    (byte > 85) as u8 + (byte > 170) as u8
}

/// A block is an `f16` scale, then one bit per weight, which is set if the weight is positive.
pub(super) fn decode_q1_0(bytes: &[u8], out: &mut [f32]) {
    decode(Format::Q1_0, bytes, out, |block, i| {
        let scale = read_scale(block);
        if block[2 + i / 8] >> (i % 8) & 1 == 1 { scale } else { -scale }
    });
}

/// A block is an `f16` scale, then the codes in order.
pub(super) fn decode_q2_0(bytes: &[u8], out: &mut [f32]) {
    decode(Format::Q2_0, bytes, out, |block, i| weight(block[2 + i / 4] >> (i % 4 * 2) & 3, block));
}

/// A block is the [runs](TRIT_RUNS), then an `f16` scale.
pub(super) fn decode_tq1_0(bytes: &[u8], out: &mut [f32]) {
    decode(Format::Tq1_0, bytes, out, |block, mut i| {
        let mut run = block;
        for (len, trits) in TRIT_RUNS {
            if i < len * trits {
                let byte = run[i % len].wrapping_mul(3_u8.pow((i / len) as u32));
                return weight(first_trit(byte), &block[52..]);
            }
            (run, i) = (&run[len..], i - len * trits);
        }
        unreachable!("the runs hold a whole block")
    });
}

/// A block is the codes, laid out as in `Q2_K`, then an `f16` scale.
pub(super) fn decode_tq2_0(bytes: &[u8], out: &mut [f32]) {
    decode(Format::Tq2_0, bytes, out, |block, i| weight(two_bits(block, i), &block[64..]));
}

/// Codes count from -1.
fn weight(code: u8, scale: &[u8]) -> f32 {
    (f32::from(code) - 1.0) * read_scale(scale)
}

fn decode(format: Format, bytes: &[u8], out: &mut [f32], weight: impl Fn(&[u8], usize) -> f32) {
    let blocks = bytes.chunks_exact(format.block_bytes());
    for (block, out) in blocks.zip(out.chunks_exact_mut(format.block_len())) {
        out.iter_mut().enumerate().for_each(|(i, value)| *value = weight(block, i));
    }
}
