//! Unpacks the formats that have a [`Codebook`].
//!
//! Each lane fetches its octet's point, which has a digit in the low three bits of each nibble.
//! The signs are moved to the fourth bits, and the nibbles then look up their codes.
//!
//! Where vectors are wide enough to hold a codebook, points are looked up in registers, two to a
//! lane. Elsewhere they are loaded one by one.

use std::marker::PhantomData;

use bytemuck::cast;

use super::{
    batch::Prefetcher,
    blocks::codes_of,
    stage::{Stage, Staged, Unpack, staged_zero},
};
use crate::{
    Format, PANEL_ROWS,
    codebook::{Codebook, Field, SPLIT_SCALE},
    simd::{LANES, Simd, unit},
};

/// The number of spans in a block.
const SPANS: usize = 8;

/// The fourth bit of every nibble.
const SIGN_BITS: i32 = 0x8888_8888_u32.cast_signed();

pub(super) struct Coded<C>(PhantomData<C>);

impl<C: Codebook> Unpack for Coded<C> {
    const FORMAT: Format = C::FORMAT;

    #[inline(always)]
    fn unpack<S: Simd, F: Staged>(
        simd: S,
        block: &[u8],
        stages: &mut [Stage],
        ahead: &mut Prefetcher,
    ) {
        const { assert!(F::GROUPS == C::GROUPS && !F::MINIMA) };
        let fields = |span| Fields::<S, C> { simd, block, span, format: PhantomData };
        let in_registers = const { C::POINTS.len() <= S::LONGEST_TABLE };
        let count = if C::HALVED { 8 } else { 4 };
        let mut points = [[0; LANES]; SPANS * 8];
        let points = &mut points[..SPANS * count];
        if !in_registers {
            for span in 0..SPANS {
                for item in 0..count {
                    points[span * count + item] = cast(fields(span).index(item));
                }
            }
            fetch_points::<C>(points);
        }

        let step = simd.mul(fields(0).unit(), simd.splat(C::STEP));
        for span in 0..SPANS {
            ahead.advance(simd);
            let (fields, points, stage) =
                (fields(span), &points[span * count..], &mut stages[span]);
            let mut unpack_two = {
                #[inline(always)]
                |octet| {
                    let digits = match in_registers {
                        true => fields.look_up_digits(octet),
                        false => [fields.digits(octet, points), fields.digits(octet + 1, points)],
                    };
                    fields.unpack_octet::<F>(octet, digits[0], stage);
                    fields.unpack_octet::<F>(octet + 1, digits[1], stage);
                }
            };
            // Written out, because a loop that stayed a loop would shift by a variable.
            unpack_two(0);
            unpack_two(2);
            for group in 0..C::GROUPS {
                let doubled = simd.shift_left(fields.read(C::SCALE, group), 1);
                let steps = simd.convert(simd.or(doubled, simd.splat_int(1)));
                stage.set_scale(simd, group, simd.mul(step, steps));
            }
        }
    }
}

/// Replaces indices with their points.
///
/// Plain loads outrun AMD's gather instructions, and NEON has none. Taking a whole block at once
/// lets the stores land before they are read back as vectors.
#[inline(never)]
fn fetch_points<C: Codebook>(indices: &mut [[u32; LANES]]) {
    for lanes in indices {
        for lane in lanes {
            // No index is out of range. A mask proves it without a branch.
            *lane = C::POINTS[*lane as usize % C::POINTS.len()];
        }
    }
}

/// One span of a panel's block.
struct Fields<'a, S, C> {
    simd: S,
    block: &'a [u8],
    span: usize,
    format: PhantomData<C>,
}

impl<S: Simd, C: Codebook> Fields<'_, S, C> {
    #[inline(always)]
    fn read(&self, field: Field, item: usize) -> S::Ints {
        let (word, shift) = field.place(self.span, item);
        let words = self.simd.load_ints(unit(self.block, C::UNIT_BYTES * PANEL_ROWS, word));
        self.simd.and(self.simd.shift_right(words, shift), field.mask().cast_signed())
    }

    #[inline(always)]
    fn unit(&self) -> S::Floats {
        let simd = self.simd;
        if const { C::UNIT_BYTES > 0 } {
            return simd.load_f16(unit(self.block, 0, 0));
        }
        let mut bits = simd.splat_int(0);
        for nibble in 0..4 {
            bits = simd.or(bits, simd.shift_left(self.read(SPLIT_SCALE, nibble), 4 * nibble));
        }
        let (bits, mut halves): ([u32; LANES], _) = (cast(bits), [0; LANES]);
        for lane in 0..LANES {
            halves[lane] = (bits[lane] as u16).to_le();
        }
        simd.load_f16(&cast(halves))
    }

    #[inline(always)]
    fn index(&self, item: usize) -> S::Ints {
        let (simd, mut index) = (self.simd, self.read(C::INDEX, item));
        if let Some(upper) = C::UPPER {
            index = simd.or(index, simd.shift_left(self.read(upper, item), C::INDEX.width));
        }
        index
    }

    /// An octet's signs, each in the fourth bit of its weight's nibble.
    #[inline(always)]
    fn signs(&self, octet: usize) -> S::Ints {
        let (simd, signs) = (self.simd, self.read(C::SIGNS, octet));
        let times = {
            #[inline(always)]
            |bits, factor| simd.mul_add_ints(bits, simd.splat_int(factor), simd.splat_int(0))
        };
        if const { C::SIGNS.width == 1 } {
            return times(signs, SIGN_BITS);
        }
        // Of four copies, seven bits apart, copy `i` has signs `i` and `i + 4` in their places.
        let seven = simd.and(times(simd.and(signs, 0x7f), 0x0102_0408), SIGN_BITS);
        // A product's top bit is the parity of the sum of the seven.
        let eighth = if C::SIGNS.width == 7 {
            times(seven, 0x1111_1111)
        } else {
            simd.shift_left(signs, 24)
        };
        simd.or(seven, simd.and(eighth, i32::MIN))
    }

    /// An octet's digits, from the span's fetched `points`.
    #[inline(always)]
    fn digits(&self, octet: usize, points: &[[u32; LANES]]) -> S::Ints {
        let simd = self.simd;
        if const { C::HALVED } {
            simd.or(cast(points[2 * octet]), simd.shift_left(cast(points[2 * octet + 1]), 4))
        } else {
            cast(points[octet])
        }
    }

    /// The digits of an even `octet` and the next, from the [packed points](Codebook::PACKED).
    #[inline(always)]
    fn look_up_digits(&self, octet: usize) -> [S::Ints; 2] {
        let simd = self.simd;
        let look_up = {
            #[inline(always)]
            |low, high| {
                let indices = simd.or(self.index(low), simd.shift_left(self.index(high), 16));
                simd.look_up_pairs(C::PACKED, indices)
            }
        };
        // Each half of a lane is an octet's: its first two bytes of digits, and its last two.
        let (front, back, mask) = if const { C::HALVED } {
            let (a, b) = (look_up(2 * octet, 2 * octet + 2), look_up(2 * octet + 1, 2 * octet + 3));
            let front = simd.select(0x0f0f_0f0f, a, simd.shift_left(b, 4));
            (front, simd.select(0x0f0f_0f0f, simd.shift_right(a, 4), b), -1)
        } else {
            let points = look_up(octet, octet + 1);
            (points, simd.shift_right(points, 2), 0x3333_3333)
        };
        [
            simd.and(simd.select(0xffff, front, simd.shift_left(back, 16)), mask),
            simd.and(simd.select(0xffff, simd.shift_right(front, 16), back), mask),
        ]
    }

    #[inline(always)]
    fn unpack_octet<F: Staged>(&self, octet: usize, digits: S::Ints, stage: &mut Stage) {
        let simd = self.simd;
        let nibbles = simd.or(digits, self.signs(octet));
        let table = const { recentred(codes_of::<F>(C::LEVELS), F::ZERO, staged_zero::<S, F>()) };
        let first = simd.look_up(table, simd.field(nibbles, 0, 4, 0));
        stage.set_octet(simd, octet, [first, simd.look_up(table, simd.field(nibbles, 4, 4, 0))]);
    }
}

/// The same `codes`, counted from another zero.
const fn recentred(mut codes: [u8; 16], from: usize, to: usize) -> [u8; 16] {
    let mut i = 0;
    while i < codes.len() {
        codes[i] = codes[i].wrapping_sub(from as u8).wrapping_add(to as u8);
        i += 1;
    }
    codes
}
