//! The block family: every quantized format as unsigned codes, scales and offsets.
//!
//! A weight is `scale * (code - zero) - minimum`. A format only says where in a panel's block
//! those are, so it costs no code for any one instruction set. Offsets here are into a panel's
//! block, sixteen times what they are in GGUF's.

use crate::{
    Format, PANEL_ROWS,
    simd::{Simd, unit},
};

/// A quantized format. A block is cut into spans of 32 weights, and a span into 8 quads.
pub(crate) trait Blocks {
    const FORMAT: Format;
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

    /// Each row's scale, for the `group`th group of the block.
    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], _group: usize) -> S::Floats {
        simd.load_f16(unit(block, 0, 0))
    }

    /// What each row subtracts from every weight of a span.
    #[inline(always)]
    fn minimum<S: Simd>(_simd: S, _block: &[u8], _span: usize) -> Option<S::Floats> {
        None
    }
}

/// The low four bits of a quad's codes, from the field at GGUF's `offset`.
#[inline(always)]
fn nibbles<S: Simd>(simd: S, block: &[u8], offset: usize, span: usize, quad: usize) -> S::Ints {
    let bytes = simd.load_ints(unit(block, offset * PANEL_ROWS, 4 * span + quad % 4));
    simd.field(bytes, quad / 4 * 4, 4, 0)
}

/// Moves the `width` bits at `from` in each byte of a unit to just above the nibble.
#[inline(always)]
fn upper_bits<S: Simd>(simd: S, bytes: &[u8; 64], from: usize, width: usize) -> S::Ints {
    simd.field(simd.load_ints(bytes), from, width, 4)
}

pub(crate) struct Q8_0;

impl Blocks for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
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
    const BITS: usize = 5;
    const ZERO: usize = 16;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], _span: usize, quad: usize) -> S::Ints {
        let fifth = upper_bits(simd, unit(block, 2 * PANEL_ROWS, 0), quad, 1);
        simd.or(nibbles(simd, block, 6, 0, quad), fifth)
    }
}

pub(crate) struct Q4K;

impl Q4K {
    /// A span's scale (`which` 0) or minimum (`which` 1): six bits, times the block's `f16`.
    ///
    /// The first four of each have a byte apiece, whose top two bits belong to the last four.
    #[inline(always)]
    fn factor<S: Simd>(simd: S, block: &[u8], span: usize, which: usize) -> S::Floats {
        let own = simd.load_bytes(unit(block, 4 * PANEL_ROWS, 4 * which + span % 4));
        let bits = if span < 4 {
            simd.field(own, 0, 6, 0)
        } else {
            let shared = simd.load_bytes(unit(block, 4 * PANEL_ROWS, 8 + span % 4));
            simd.or(simd.field(shared, 4 * which, 4, 0), simd.field(own, 6, 2, 4))
        };
        simd.mul(simd.load_f16(unit(block, 0, which)), simd.convert(simd.spread(bits)))
    }
}

impl Blocks for Q4K {
    const FORMAT: Format = Format::Q4K;
    const BITS: usize = 4;
    const ZERO: usize = 0;
    const MINIMA: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        nibbles(simd, block, 16, span, quad)
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        Self::factor(simd, block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(simd: S, block: &[u8], span: usize) -> Option<S::Floats> {
        Some(Self::factor(simd, block, span, 1))
    }
}

pub(crate) struct Q6K;

impl Blocks for Q6K {
    const FORMAT: Format = Format::Q6K;
    const BITS: usize = 6;
    const ZERO: usize = 32;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        let upper = unit(block, 128 * PANEL_ROWS, 2 * span + quad / 4);
        simd.or(nibbles(simd, block, 0, span, quad), upper_bits(simd, upper, quad % 4 * 2, 2))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        let own = simd.convert(simd.load_i8(unit(block, 192 * PANEL_ROWS, group)));
        simd.mul(simd.load_f16(unit(block, 208 * PANEL_ROWS, 0)), own)
    }
}
