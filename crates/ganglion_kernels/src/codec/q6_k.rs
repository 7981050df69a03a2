//! `Q6_K`: sixteen groups of 16 signed 6-bit codes, whose scales are multiples of one unit.
//!
//! | Bytes | Field |
//! |---|---|
//! | 128 | the codes' low nibbles |
//! | 64 | their upper two bits |
//! | 16 | each group's scale, as a signed number of units |
//! | 2 | the unit, an `f16` |
//!
//! Each half of the block, 128 weights, has its own half of the first two fields.

use super::floats::{covering_half, read_scale, write_scale};
use super::groups::{Codes, Groups, spread};
use super::lanes::Lanes;
use crate::Format;

const LEN: usize = Format::Q6K.block_len();
const BYTES: usize = Format::Q6K.block_bytes();
const GROUP: usize = 16;
const CODES: Codes = (-32.0, 31.0);

const HIGH_BITS: usize = 128;
const SCALES: usize = 192;
const UNIT: usize = 208;

/// The codes to try a group's extreme weight on.
const REACHES: [f32; 28] = spread(-27.0, -32.4);

#[inline(always)]
pub(super) fn encode(values: &[f32], out: &mut [u8]) {
    for (values, block) in values.as_chunks::<LEN>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        let halves = [Groups::<GROUP>::new(&values[..128]), Groups::new(&values[128..])];
        let ideal = [halves[0].best_scale(CODES, &REACHES), halves[1].best_scale(CODES, &REACHES)];
        let widest = ideal[0].abs().below(ideal[1].abs()).pick(ideal[1], ideal[0]).extreme();
        let unit = covering_half(widest / -128.0);

        block.fill(0);
        write_scale(unit, &mut block[UNIT..]);
        for (half, groups) in halves.iter().enumerate() {
            let scales = round_scales(groups, ideal[half], unit);
            block[SCALES + 8 * half..][..8].copy_from_slice(&scales.to_bytes());
            let codes = groups.codes(scales * unit, Lanes::ZERO, CODES);
            for (quarter, codes) in codes.as_flattened().chunks_exact(32).enumerate() {
                let [(low, low_shift), (high, high_shift)] = places(4 * half + quarter);
                for (i, code) in codes.iter().enumerate() {
                    block[low + i] |= (code & 15) << low_shift;
                    block[high + i] |= code >> 4 << high_shift;
                }
            }
        }
    }
}

/// The best numbers of units near the `ideal` scales.
#[inline(always)]
fn round_scales(groups: &Groups<GROUP>, ideal: Lanes, unit: f32) -> Lanes {
    let ideal = ideal.over(unit.into());
    let (mut best, mut least_error) = (Lanes::ZERO, Lanes::from(f32::INFINITY));
    for step in [0.0, -1.0, 1.0, -2.0, 2.0] {
        let scales = (ideal + step).round_within(-128.0, 127.0);
        let error = groups.error(scales * unit, Lanes::ZERO, CODES);
        best = error.below(least_error).pick(scales, best);
        least_error = least_error.min(error);
    }
    best
}

/// Where a run of 32 weights keeps its low and its high bits, each as (first byte, shift).
#[inline(always)]
fn places(run: usize) -> [(usize, usize); 2] {
    let (half, quarter) = (run / 4, run % 4);
    [(64 * half + 32 * (quarter % 2), 4 * (quarter / 2)), (HIGH_BITS + 32 * half, 2 * quarter)]
}

pub(super) fn decode(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in bytes.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<LEN>().0) {
        let unit = read_scale(&block[UNIT..]);
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let scale = unit * f32::from(block[SCALES + group].cast_signed());
            let [(low, low_shift), (high, high_shift)] = places(group / 2);
            for (i, value) in (GROUP * (group % 2)..).zip(out) {
                let code =
                    block[low + i] >> low_shift & 15 | (block[high + i] >> high_shift & 3) << 4;
                *value = scale * f32::from(code.cast_signed() - 32);
            }
        }
    }
}
