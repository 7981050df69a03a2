//! The members of the [block family](super::blocks) that have 256 weights, in groups whose scales
//! are small multiples of the block's.

use super::blocks::{Blocks, Spans, bits, codes_of, iq4_half_codes, nibbles};
use crate::{
    Format, PANEL_ROWS,
    codec::IQ4_LEVELS,
    simd::{Simd, unit},
};

/// A 6-bit number with an offset of -32. `low` locates its low nibble and `high` its top two bits,
/// each as a byte of the GGUF block and the index of the part within that byte.
#[inline(always)]
fn six_bits<S: Simd>(
    simd: S,
    block: &[u8],
    low: (usize, usize),
    high: (usize, usize),
) -> S::Floats {
    let low = simd.field(simd.load_bytes(unit(block, 0, low.0)), 4 * low.1, 4, 0);
    let high = simd.field(simd.load_bytes(unit(block, 0, high.0)), 2 * high.1, 2, 4);
    simd.convert(simd.add_ints(simd.spread(simd.or(low, high)), simd.splat_int(-32)))
}

pub(crate) struct Q2K;

impl Q2K {
    /// A group's scale (`which` 0) or minimum (`which` 1): a nibble, times the block's `f16`.
    #[inline(always)]
    fn factor<S: Simd>(simd: S, block: &[u8], group: usize, which: usize) -> S::Floats {
        let own = simd.field(simd.load_bytes(unit(block, 0, group)), 4 * which, 4, 0);
        simd.mul(simd.load_f16(unit(block, 80 * PANEL_ROWS, which)), simd.convert(simd.spread(own)))
    }
}

impl Blocks for Q2K {
    const FORMAT: Format = Format::Q2K;
}

impl Spans for Q2K {
    const BITS: usize = 2;
    const ZERO: usize = 0;
    const GROUPS: usize = 2;
    const MINIMA: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        bits(simd, block, (16, 2, 0), span, quad)
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        Self::factor(simd, block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(simd: S, block: &[u8], group: usize) -> Option<S::Floats> {
        Some(Self::factor(simd, block, group, 1))
    }
}

/// Its codes are doubled and its scales halved, which makes its zero 8.
pub(crate) struct Q3K;

impl Blocks for Q3K {
    const FORMAT: Format = Format::Q3K;
}

impl Spans for Q3K {
    const BITS: usize = 4;
    const ZERO: usize = 8;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        simd.or(bits(simd, block, (32, 2, 1), span, quad), bits(simd, block, (0, 1, 3), span, quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        let own = six_bits(simd, block, (96 + group % 8, group / 8), (104 + group % 4, group / 4));
        simd.mul(simd.mul(simd.load_f16(unit(block, 108 * PANEL_ROWS, 0)), simd.splat(0.5)), own)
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
}

impl Spans for Q4K {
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
    fn minimum<S: Simd>(simd: S, block: &[u8], group: usize) -> Option<S::Floats> {
        Some(Self::factor(simd, block, group, 1))
    }
}

pub(crate) struct Q5K;

impl Blocks for Q5K {
    const FORMAT: Format = Format::Q5K;
}

impl Spans for Q5K {
    const BITS: usize = 5;
    const ZERO: usize = 0;
    const MINIMA: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        simd.or(nibbles(simd, block, 48, span, quad), bits(simd, block, (16, 1, 4), span, quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        Q4K::scale(simd, block, group)
    }

    #[inline(always)]
    fn minimum<S: Simd>(simd: S, block: &[u8], group: usize) -> Option<S::Floats> {
        Q4K::minimum(simd, block, group)
    }
}

pub(crate) struct Q6K;

impl Blocks for Q6K {
    const FORMAT: Format = Format::Q6K;
}

impl Spans for Q6K {
    const BITS: usize = 6;
    const ZERO: usize = 32;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        simd.or(nibbles(simd, block, 0, span, quad), bits(simd, block, (128, 2, 4), span, quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        let own = simd.convert(simd.load_i8(unit(block, 192 * PANEL_ROWS, group)));
        simd.mul(simd.load_f16(unit(block, 208 * PANEL_ROWS, 0)), own)
    }
}

pub(crate) struct Iq4Xs;

impl Blocks for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;
}

impl Spans for Iq4Xs {
    const BITS: usize = 8;
    const ZERO: usize = 128;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, block: &[u8], span: usize, quad: usize) -> S::Ints {
        simd.look_up(const { codes_of::<Self>(IQ4_LEVELS) }, nibbles(simd, block, 8, span, quad))
    }

    #[inline(always)]
    fn half_codes<S: Simd>(
        simd: S,
        block: &[u8],
        span: usize,
        quad: usize,
        which: usize,
    ) -> S::Ints {
        simd.look_up(iq4_half_codes(which), nibbles(simd, block, 8, span, quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(simd: S, block: &[u8], group: usize) -> S::Floats {
        let own = six_bits(simd, block, (4 + group / 2, group % 2), (2 + group / 4, group % 4));
        simd.mul(simd.load_f16(unit(block, 0, 0)), own)
    }
}
