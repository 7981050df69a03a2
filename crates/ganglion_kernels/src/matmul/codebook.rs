//! Unpacks the formats that have a [`Codebook`].
//!
//! Each lane fetches its octet's point, which has a digit in the low three bits of each nibble.
//! The signs are moved to the fourth bits, and the nibbles then look up their codes.

use std::marker::PhantomData;

use bytemuck::cast;

use super::{
    blocks::{Spans, codes_of},
    staged::{Stage, Unpack, prefetch_span},
};
use crate::{
    Format, PANEL_ROWS,
    codebook::{Codebook, Field, STREWN_UNIT},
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
    fn unpack<S: Simd, F: Spans>(simd: S, block: &[u8], stages: &mut [Stage]) {
        const { assert!(F::GROUPS == C::GROUPS && !F::MINIMA) };
        let fields = |span| Fields::<S, C> { simd, block, span, format: PhantomData };
        let count = if C::HALVED { 8 } else { 4 };
        let mut points = [[0; LANES]; SPANS * 8];
        let points = &mut points[..SPANS * count];
        for span in 0..SPANS {
            for item in 0..count {
                points[span * count + item] = cast(fields(span).index(item));
            }
        }
        fetch_points::<C>(points);

        let step = simd.mul(fields(0).unit(), simd.splat(C::STEP));
        for span in 0..SPANS {
            prefetch_span(simd, block, span, SPANS);
            let (fields, points, stage) =
                (fields(span), &points[span * count..], &mut stages[span]);
            // Written out, because a loop that stayed a loop would shift by a variable.
            fields.unpack_octet::<F>(0, points, stage);
            fields.unpack_octet::<F>(1, points, stage);
            fields.unpack_octet::<F>(2, points, stage);
            fields.unpack_octet::<F>(3, points, stage);
            for group in 0..C::GROUPS {
                let doubled = simd.shift_left(fields.read(C::SCALE, group), 1);
                let steps = simd.convert(simd.or(doubled, simd.splat_int(1)));
                stage.scales[group] = cast(simd.mul(step, steps));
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
            bits = simd.or(bits, simd.shift_left(self.read(STREWN_UNIT, nibble), 4 * nibble));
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

    #[inline(always)]
    fn unpack_octet<F: Spans>(&self, octet: usize, points: &[[u32; LANES]], stage: &mut Stage) {
        let simd = self.simd;
        let digits = if const { C::HALVED } {
            simd.or(cast(points[2 * octet]), simd.shift_left(cast(points[2 * octet + 1]), 4))
        } else {
            cast(points[octet])
        };
        let nibbles = simd.or(digits, self.signs(octet));
        let table = const { codes_of::<F>(C::LEVELS) };
        stage.codes[2 * octet] = cast(simd.look_up(table, simd.field(nibbles, 0, 4, 0)));
        stage.codes[2 * octet + 1] = cast(simd.look_up(table, simd.field(nibbles, 4, 4, 0)));
    }
}
