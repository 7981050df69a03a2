//! `Q3_K`: sixteen groups of 16 signed 3-bit codes, whose scales are multiples of one unit.
//!
//! | Bytes | Field |
//! |---|---|
//! | 32 | the codes' third bits: run `r` of 32 weights has bit `r` of each byte |
//! | 64 | their low two bits, as in `Q2_K` |
//! | 8 | the low nibbles of the groups' scales, which count from -32 units |
//! | 4 | their upper two bits |
//! | 2 | the unit, an `f16` |

use super::{floats::read_scale, q2_k::two_bits};
use crate::Format;

const LEN: usize = Format::Q3K.block_len();
const BYTES: usize = Format::Q3K.block_bytes();
const GROUP: usize = 16;

pub(super) fn decode(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in bytes.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<LEN>().0) {
        let unit = read_scale(&block[108..]);
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            let scale = unit * (f32::from(low | high << 4) - 32.0);
            for (i, value) in (GROUP * group..).zip(out) {
                let code = two_bits(&block[32..], i) | (block[i % 32] >> (i / 32) & 1) << 2;
                *value = scale * (f32::from(code) - 4.0);
            }
        }
    }
}
