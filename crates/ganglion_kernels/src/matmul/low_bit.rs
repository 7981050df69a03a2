//! The members of the [block family](super::blocks) that models are trained in: binary, ternary
//! and `NVFP4` weights.
//!
//! The zero point must be at least 8, so narrow codes are shifted left and their scales divided to
//! match.

use super::{
    batch::Prefetcher,
    blocks::{Blocks, Spans, bits, codes_of},
    stage::{Stage, Staged, Unpack, staged_zero},
};
use crate::{
    Format, PANEL_ROWS,
    codec::{FP4_LEVELS, TRIT_RUNS, e4m3_magnitude, first_trit},
    simd::{Simd, unit},
};

/// One eighth of the `f16` at GGUF's `offset`.
#[inline(always)]
fn eighth<S: Simd>(simd: S, block: &[u8], offset: usize) -> S::Floats {
    simd.mul(simd.load_f16(unit(block, offset * PANEL_ROWS, 0)), simd.splat(0.125))
}

pub(crate) struct Q1_0;

impl Blocks for Q1_0 {
    const FORMAT: Format = Format::Q1_0;
}

impl Spans for Q1_0 {
    const BITS: usize = 5;
    const ZERO: usize = 8;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        bits(simd, block, (2, 1, 4), span, quad)
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], _group: usize) -> S::Floats {
        eighth(simd, block, 0)
    }
}

/// Two bits for each weight at GGUF's offset `CODES`, and an `f16` scale at `SCALE`.
pub(crate) struct TwoBits<const CODES: usize, const SCALE: usize>;

pub(crate) type Q2_0 = TwoBits<2, 0>;
pub(crate) type Tq2_0 = TwoBits<0, 64>;

impl Blocks for Q2_0 {
    const FORMAT: Format = Format::Q2_0;
}

impl Blocks for Tq2_0 {
    const FORMAT: Format = Format::Tq2_0;
}

impl<const CODES: usize, const SCALE: usize> Spans for TwoBits<CODES, SCALE> {
    const BITS: usize = 5;
    const ZERO: usize = 8;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        bits(simd, block, (CODES, 2, 3), span, quad)
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], _group: usize) -> S::Floats {
        eighth(simd, block, SCALE)
    }
}

/// Each of a byte's codes follows from the one before, so a block is only ever unpacked whole.
pub(super) struct Tq1_0;

impl Unpack for Tq1_0 {
    const FORMAT: Format = Format::Tq1_0;

    #[inline(always)]
    fn unpack<S: Simd, F: Staged>(
        simd: S,
        block: &[u8],
        stages: &mut [Stage],
        ahead: &mut Prefetcher,
    ) {
        let least = const { (staged_zero::<S, F>() as u8).wrapping_sub(1) };
        let triple = {
            #[inline(always)]
            |bytes| simd.map_bytes(bytes, |byte| byte.wrapping_mul(3))
        };
        let codes = {
            #[inline(always)]
            |bytes| simd.map_bytes(bytes, |byte| least.wrapping_add(first_trit(byte)))
        };
        let (mut word, mut first) = (0, 0);
        for (len, trits) in TRIT_RUNS {
            // A run of one word has the second quad of an octet in the next digits of the first.
            let (words, is_short) = (len / 4, len == 4);
            for pair in 0..words.div_ceil(2) {
                let mut bytes = [simd.load_ints(unit(block, 0, word + 2 * pair)); 2];
                bytes[1] = match is_short {
                    true => triple(bytes[0]),
                    false => simd.load_ints(unit(block, 0, word + 2 * pair + 1)),
                };
                for step in 0..if is_short { trits / 2 } else { trits } {
                    let octet = first + step * words.div_ceil(2) + pair;
                    let quads = [codes(bytes[0]), codes(bytes[1])];
                    stages[octet / 4].set_octet(simd, octet % 4, quads);
                    for _ in 0..if is_short { 2 } else { 1 } {
                        bytes = [triple(bytes[0]), triple(bytes[1])];
                    }
                }
            }
            (word, first) = (word + words, first + len * trits / 8);
        }
        for stage in stages {
            ahead.advance(simd);
            stage.set_scale(simd, 0, simd.load_f16(unit(block, 52 * PANEL_ROWS, 0)));
        }
    }
}

pub(crate) struct Nvfp4;

impl Blocks for Nvfp4 {
    const FORMAT: Format = Format::Nvfp4;
}

impl Spans for Nvfp4 {
    const BITS: usize = 5;
    const ZERO: usize = 16;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        let bytes = simd.load_ints(unit(block, 4 * PANEL_ROWS, 4 * span + quad / 4 * 2 + quad % 2));
        let nibbles = simd.field(bytes, quad / 2 % 2 * 4, 4, 0);
        simd.look_up(const { codes_of::<Self>(FP4_LEVELS) }, nibbles)
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        let mut bytes: [u8; PANEL_ROWS] = *unit(block, 0, group);
        for byte in &mut bytes {
            *byte = e4m3_magnitude(*byte);
        }
        // Half of it, negated, as if it were normal. A subnormal one is twice that, less the least
        // normal one, which is nearer to zero only for those.
        let exponent = simd.splat_int((256 + 127 - 8) << 23);
        let normal = simd.add_ints(simd.shift_left(simd.load_u8(&bytes), 20), exponent);
        let normal = simd.reinterpret(normal);
        let subnormal = simd.mul_add(normal, simd.splat(2.0), simd.splat(1.0 / 128.0));
        simd.mul(simd.max(normal, subnormal), simd.splat(-1.0))
    }
}
