//! `Q2_K`: sixteen groups of 16 2-bit codes, each on a grid `scale * code - offset` of its own.
//!
//! | Bytes | Field |
//! |---|---|
//! | 16 | each group's scale in a low nibble and its offset in the high one, as numbers of units |
//! | 64 | the codes: four runs of 32 weights share 32 bytes, from the low bits up |
//! | 2 | the unit of the scales, an `f16` |
//! | 2 | the unit of the offsets, an `f16` |

use super::floats::read_scale;
use crate::Format;

const LEN: usize = Format::Q2K.block_len();
const BYTES: usize = Format::Q2K.block_bytes();
const GROUP: usize = 16;

/// The code of weight `i`, from the field that starts at `codes`.
pub(super) fn two_bits(codes: &[u8], i: usize) -> u8 {
    codes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3
}

pub(super) fn decode(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in bytes.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<LEN>().0) {
        let (scale_unit, offset_unit) = (read_scale(&block[80..]), read_scale(&block[82..]));
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let scale = scale_unit * f32::from(block[group] & 15);
            let offset = offset_unit * f32::from(block[group] >> 4);
            for (i, value) in (GROUP * group..).zip(out) {
                *value = scale * f32::from(two_bits(&block[16..], i)) - offset;
            }
        }
    }
}
