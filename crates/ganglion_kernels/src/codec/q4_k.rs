//! `Q4_K`: eight groups of 32 4-bit codes, each on a grid `scale * code - offset` of its own.
//!
//! | Bytes | Field |
//! |---|---|
//! | 2 | the unit of the scales, an `f16` |
//! | 2 | the unit of the offsets, an `f16` |
//! | 12 | each group's scale and offset, as 6-bit numbers of units |
//! | 128 | the codes: an even group in the low nibbles of 32 bytes, the next in the high ones |
//!
//! `Q5_K` has 32 more bytes before the codes, with group `g`'s fifth bits at bit `g` of each.

use super::floats::{covering_half, read_scale, write_scale};
use super::groups::{Codes, Groups, spread};
use super::lanes::{LANES, Lanes};
use crate::Format;

const LEN: usize = Format::Q4K.block_len();
const BYTES: usize = Format::Q4K.block_bytes();
const GROUP: usize = 32;
const CODES: Codes = (0.0, 15.0);
const MAX_UNITS: f32 = 63.0;

/// How far past each end of the grid to try a group's extreme weights, in codes.
const OVERHANGS: [f32; 5] = spread(-0.4, 0.8);

/// A grid for each group, and what it costs.
#[derive(Clone, Copy)]
struct Grids {
    scale: Lanes,
    offset: Lanes,
    error: Lanes,
}

impl Grids {
    const NONE: Self =
        Self { scale: Lanes::ZERO, offset: Lanes::ZERO, error: Lanes([f32::INFINITY; LANES]) };

    #[inline(always)]
    fn keep_better(&mut self, other: Self) {
        let better = other.error.below(self.error);
        self.scale = better.pick(other.scale, self.scale);
        self.offset = better.pick(other.offset, self.offset);
        self.error = better.pick(other.error, self.error);
    }
}

#[inline(always)]
pub(super) fn encode(values: &[f32], out: &mut [u8]) {
    for (values, block) in values.as_chunks::<LEN>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        let groups = Groups::<GROUP>::new(values);
        let ideal = best_grids(&groups);
        let scale_unit = covering_half(ideal.scale.extreme() / MAX_UNITS);
        let offset_unit = covering_half(ideal.offset.extreme() / MAX_UNITS);
        let Grids { scale, offset, .. } = round_grids(&groups, ideal, scale_unit, offset_unit);

        write_scale(scale_unit, block);
        write_scale(offset_unit, &mut block[2..]);
        pack_grids(scale.to_bytes(), offset.to_bytes(), &mut block[4..16]);
        let codes = groups.codes(scale * scale_unit, offset * offset_unit, CODES);
        for ([even, odd], bytes) in codes.as_chunks().0.iter().zip(block[16..].chunks_mut(GROUP)) {
            for ((even, odd), byte) in even.iter().zip(odd).zip(bytes) {
                *byte = even | odd << 4;
            }
        }
    }
}

/// The best grids if scales and offsets could be any non-negative number.
#[inline(always)]
fn best_grids(groups: &Groups<GROUP>) -> Grids {
    let (mut total, mut x) = (Lanes::ZERO, Lanes::ZERO);
    for (&value, &w) in groups.values.iter().zip(&groups.importance) {
        total += w;
        x += w * value;
    }
    let mut best = Grids::NONE;
    for under in OVERHANGS {
        for over in OVERHANGS {
            let scale = (groups.greatest - groups.least) / (CODES.1 + under + over);
            let sums = groups.moments(scale, -groups.least - scale * under, CODES);
            let slope = (total * sums.qx - x * sums.q).over(total * sums.qq - sums.q * sums.q);
            let offset = ((slope * sums.q - x) / total).max(0.0);
            let scale = (sums.qx + offset * sums.q).over(sums.qq).max(0.0);
            // The group's sum of squares is left out: it is the same for every grid.
            let error = offset * (offset * total + x * 2.0) - scale * (sums.qx + offset * sums.q);
            best.keep_better(Grids { scale, offset, error });
        }
    }
    best
}

/// The best grids near the `ideal` ones that the block can hold, in whole units.
#[inline(always)]
fn round_grids(groups: &Groups<GROUP>, ideal: Grids, scale_unit: f32, offset_unit: f32) -> Grids {
    let mut best = Grids::NONE;
    for scale_step in [0.0, -1.0, 1.0] {
        let scale = (ideal.scale.over(scale_unit.into()) + scale_step).round_within(0.0, MAX_UNITS);
        // The middle of the grid stays where it was.
        let centred = ideal.offset + (scale * scale_unit - ideal.scale) * (CODES.1 / 2.0);
        for offset_step in [0.0, -1.0, 1.0] {
            let offset =
                (centred.over(offset_unit.into()) + offset_step).round_within(0.0, MAX_UNITS);
            let error = groups.error(scale * scale_unit, offset * offset_unit, CODES);
            best.keep_better(Grids { scale, offset, error });
        }
    }
    best
}

/// The first four groups take six bits of a byte each. The others fill the gaps.
#[inline(always)]
fn pack_grids(scales: [u8; LANES], offsets: [u8; LANES], bytes: &mut [u8]) {
    for i in 0..4 {
        bytes[i] = scales[i] | scales[i + 4] >> 4 << 6;
        bytes[i + 4] = offsets[i] | offsets[i + 4] >> 4 << 6;
        bytes[i + 8] = scales[i + 4] & 15 | offsets[i + 4] << 4;
    }
}

/// A group's scale and offset, in units.
fn unpack_grid(bytes: &[u8], group: usize) -> (u8, u8) {
    let (scale, offset, rest) = (bytes[group % 4], bytes[group % 4 + 4], bytes[group % 4 + 8]);
    if group < 4 {
        (scale & 63, offset & 63)
    } else {
        (scale >> 6 << 4 | rest & 15, offset >> 6 << 4 | rest >> 4)
    }
}

/// Decodes blocks that have `FIFTHS` bytes of fifth bits.
pub(super) fn decode<const FIFTHS: usize>(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in bytes.chunks_exact(BYTES + FIFTHS).zip(out.as_chunks_mut::<LEN>().0) {
        let (scale_unit, offset_unit) = (read_scale(block), read_scale(&block[2..]));
        let (fifths, nibbles) = block[16..].split_at(FIFTHS);
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let (scale, offset) = unpack_grid(&block[4..16], group);
            let (scale, offset) = (scale_unit * f32::from(scale), offset_unit * f32::from(offset));
            for (i, (byte, value)) in nibbles[GROUP * (group / 2)..].iter().zip(out).enumerate() {
                let fifth = fifths.get(i).map_or(0, |bits| bits >> group & 1);
                *value = scale * f32::from(byte >> (4 * (group % 2)) & 15 | fifth << 4) - offset;
            }
        }
    }
}
