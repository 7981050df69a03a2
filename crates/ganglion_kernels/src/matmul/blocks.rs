//! The block family: every quantized format as unsigned codes, scales and offsets.
//!
//! A weight is `scale * (code - zero) - minimum`. A format only describes where those fields are in
//! a panel's block, so it needs no code per instruction set. Offsets here are into a panel's block,
//! and are sixteen times GGUF's. Formats with 32 weights per block are here, and those with 256 are
//! in [`k_blocks`](super::k_blocks).

use crate::{
    Format, PANEL_ROWS,
    codec::{FP4_LEVELS, IQ4_LEVELS},
    simd::{Simd, unit},
};

/// A quantized format that a tile can read as it is stored.
pub(crate) trait Blocks: Spans {
    const FORMAT: Format;
}

/// The layout of a block's weights. A block is divided into *spans* of 32 weights, and a span into
/// 8 *quads* of four.
pub(crate) trait Spans {
    /// The width of a code.
    const BITS: usize;
    /// The code that stands for zero: 0, or a power of two from 8 up.
    const ZERO: usize;
    /// How many groups of weights in a span have a scale of their own: 1 or 2.
    const GROUPS: usize = 1;
    /// Whether [`Self::minimum`] gives any.
    const MINIMA: bool = false;

    /// Four codes for each row.
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints;

    /// The low (`which` 0) or high (1) nibbles of [`Self::codes`].
    #[inline(always)]
    fn half_codes<S: Simd>(
        simd: S,
        block: &[u8],
        span: usize,
        quad: usize,
        which: usize,
    ) -> S::Ints {
        simd.field(Self::codes(simd, block, span, quad), 4 * which, 4, 0)
    }

    /// Each row's scale, for the `group`th group of the block.
    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], _group: usize) -> S::Floats {
        simd.load_f16(unit(block, 0, 0))
    }

    /// What each row subtracts from every weight of a group.
    #[inline(always)]
    fn minimum<S: Simd>(_simd: S, _block: &[u8], _group: usize) -> Option<S::Floats> {
        None
    }
}

/// Moves `width` bits of a quad's codes, from the field at GGUF's `offset`, to bit `to` of each byte.
#[inline(always)]
pub(super) fn bits<S: Simd>(
    simd: S,
    block: &[u8],
    (offset, width, to): (usize, usize, usize),
    span: usize,
    quad: usize,
) -> S::Ints {
    let (index, from) = match width {
        4 => (quad % 4, quad / 4),
        2 => (quad / 4, quad % 4),
        _ => (0, quad),
    };
    let bytes = simd.load_ints(unit(block, offset * PANEL_ROWS, width * span + index));
    simd.field(bytes, from * width, width, to)
}

/// The low four bits of a quad's codes, from the field at GGUF's `offset`.
#[inline(always)]
pub(super) fn nibbles<S: Simd>(
    simd: S,
    block: &[u8],
    offset: usize,
    span: usize,
    quad: usize,
) -> S::Ints {
    bits(simd, block, (offset, 4, 0), span, quad)
}

/// The codes that stand for some `levels` in `B`.
pub(super) const fn codes_of<B: Spans>(levels: [i8; 16]) -> [u8; 16] {
    let (mut codes, mut i) = ([0; 16], 0);
    while i < codes.len() {
        let code = B::ZERO as i32 + levels[i] as i32;
        assert!(code >> B::BITS == 0, "a level is out of the codes' range");
        codes[i] = code as u8;
        i += 1;
    }
    codes
}

/// The low (`which` 0) or high (1) nibble of each of the `IQ4` formats' codes.
#[inline(always)]
pub(super) fn iq4_half_codes(which: usize) -> [u8; 16] {
    let codes = u128::from_ne_bytes(const { codes_of::<Iq4Nl>(IQ4_LEVELS) });
    (codes >> (4 * which) & u128::from_ne_bytes([15; 16])).to_ne_bytes()
}

/// The `f16` that follows a block's scale and is added to every weight, negated.
#[inline(always)]
fn negated_second_half<S: Simd>(simd: S, block: &[u8]) -> Option<S::Floats> {
    Some(simd.mul(simd.load_f16(unit(block, 0, 1)), simd.splat(-1.0)))
}

pub(crate) struct Q8_0;

impl Blocks for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
}

impl Spans for Q8_0 {
    const BITS: usize = 8;
    const ZERO: usize = 128;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.load_ints(unit(block, 2 * PANEL_ROWS, quad))
    }
}

pub(crate) struct Q4_0;

impl Blocks for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
}

impl Spans for Q4_0 {
    const BITS: usize = 4;
    const ZERO: usize = 8;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        nibbles(simd, block, 2, 0, quad)
    }
}

pub(crate) struct Q5_0;

impl Blocks for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
}

impl Spans for Q5_0 {
    const BITS: usize = 5;
    const ZERO: usize = 16;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.or(nibbles(simd, block, 6, 0, quad), bits(simd, block, (2, 1, 4), 0, quad))
    }
}

pub(crate) struct Q4_1;

impl Blocks for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
}

impl Spans for Q4_1 {
    const BITS: usize = 4;
    const ZERO: usize = 0;
    const MINIMA: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        nibbles(simd, block, 4, 0, quad)
    }

    #[inline(always)]
    fn minimum<S: Simd>(simd: S, block: &[u8], _group: usize) -> Option<S::Floats> {
        negated_second_half(simd, block)
    }
}

pub(crate) struct Q5_1;

impl Blocks for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
}

impl Spans for Q5_1 {
    const BITS: usize = 5;
    const ZERO: usize = 0;
    const MINIMA: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.or(nibbles(simd, block, 8, 0, quad), bits(simd, block, (4, 1, 4), 0, quad))
    }

    #[inline(always)]
    fn minimum<S: Simd>(simd: S, block: &[u8], _group: usize) -> Option<S::Floats> {
        negated_second_half(simd, block)
    }
}

pub(crate) struct Iq4Nl;

impl Blocks for Iq4Nl {
    const FORMAT: Format = Format::Iq4Nl;
}

impl Spans for Iq4Nl {
    const BITS: usize = 8;
    const ZERO: usize = 128;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.look_up(const { codes_of::<Self>(IQ4_LEVELS) }, nibbles(simd, block, 2, 0, quad))
    }

    #[inline(always)]
    fn half_codes<S: Simd>(
        simd: S,
        block: &[u8],
        _span: usize,
        quad: usize,
        which: usize,
    ) -> S::Ints {
        simd.look_up(iq4_half_codes(which), nibbles(simd, block, 2, 0, quad))
    }
}

pub(crate) struct Mxfp4;

impl Blocks for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;
}

impl Spans for Mxfp4 {
    const BITS: usize = 5;
    const ZERO: usize = 16;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.look_up(const { codes_of::<Self>(FP4_LEVELS) }, nibbles(simd, block, 1, 0, quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], _group: usize) -> S::Floats {
        // The least exponent, 2⁻¹²⁷, reads as zero, which spares empty blocks subnormal arithmetic.
        let power = simd.reinterpret(simd.shift_left(simd.load_u8(unit(block, 0, 0)), 23));
        simd.mul(power, simd.splat(0.5))
    }
}
