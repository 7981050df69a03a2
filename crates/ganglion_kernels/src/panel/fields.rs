//! The fields that each format's block is cut into.

use super::recode::{CodeWidth, Codes};
use crate::Format;

/// How a panel keeps a field of a block.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// As it is, in units of one byte. At most 16 bytes.
    Bytes,
    /// As it is, in units of two bytes. At most 4 bytes.
    Halves,
    /// As it is, in units of four bytes.
    Words,
    /// Signed 8-bit codes. Each has its top bit flipped, since codes are unsigned in every format.
    Signed,
    /// Up to four words, each with the codes of consecutive weights in order.
    InOrder(CodeWidth),
    /// Codes whose bytes GGUF shares among several spans of 32 weights.
    Shared(Codes),
}

impl Field {
    /// The size of its unit.
    pub const fn unit(self) -> usize {
        match self {
            Self::Bytes => 1,
            Self::Halves => 2,
            _ => 4,
        }
    }
}

/// A block's fields in GGUF's order, each with its size.
pub(super) const fn of(format: Format) -> &'static [(usize, Field)] {
    use Codes::{AlternateFourBits, FourBits, OneBit, TwoBits};
    use Field::{Bytes, Halves, InOrder, Shared, Signed, Words};

    match format {
        Format::F32 => &[(4, Words)],
        Format::F16 | Format::Bf16 => &[(2, Halves)],
        // Scale; codes.
        Format::Q8_0 => &[(2, Halves), (32, Signed)],
        Format::Q4_0 | Format::Iq4Nl => &[(2, Halves), (16, Words)],
        Format::Mxfp4 => &[(1, Bytes), (16, Words)],
        // Scale and minimum; fifth bits, if any; nibbles.
        Format::Q4_1 => &[(4, Halves), (16, Words)],
        Format::Q5_1 => &[(4, Halves), (4, InOrder(CodeWidth::One)), (16, Words)],
        // Scale; fifth bits; low nibbles.
        Format::Q5_0 => &[(2, Halves), (4, InOrder(CodeWidth::One)), (16, Words)],
        // Scale of scales and scale of minima; 6-bit scales and minima; codes.
        Format::Q4K => &[(4, Halves), (12, Bytes), (128, Shared(FourBits))],
        // The same, with fifth bits before the nibbles.
        Format::Q5K => &[(4, Halves), (12, Bytes), (32, Shared(OneBit)), (128, Shared(FourBits))],
        // Low nibbles; upper two bits; scales; scale of scales.
        Format::Q6K => {
            &[(128, Shared(AlternateFourBits)), (64, Shared(TwoBits)), (16, Bytes), (2, Halves)]
        }
        // 4-bit scales and minima; codes; scale of scales and scale of minima.
        Format::Q2K => &[(16, Bytes), (64, Shared(TwoBits)), (4, Halves)],
        // Third bits; low two bits; 6-bit scales; scale of scales.
        Format::Q3K => &[(32, Shared(OneBit)), (64, Shared(TwoBits)), (12, Bytes), (2, Halves)],
        // Scale of scales; 6-bit scales; codes.
        Format::Iq4Xs => &[(2, Halves), (6, Bytes), (128, Words)],
        // Scale of scales, unless it is strewn over the rest; words of indices, signs and scales.
        Format::Iq1S => &[(2, Halves), (48, Words)],
        Format::Iq1M => &[(56, Words)],
        Format::Iq2Xxs => &[(2, Halves), (64, Words)],
        Format::Iq2Xs => &[(2, Halves), (72, Words)],
        Format::Iq2S => &[(2, Halves), (80, Words)],
        Format::Iq3Xxs => &[(2, Halves), (96, Words)],
        Format::Iq3S => &[(2, Halves), (108, Words)],
        // Scale; codes.
        Format::Q1_0 => &[(2, Halves), (16, InOrder(CodeWidth::One))],
        Format::Q2_0 => &[(2, Halves), (16, InOrder(CodeWidth::Two))],
        // Codes; scale.
        Format::Tq1_0 => &[(52, Words), (2, Halves)],
        Format::Tq2_0 => &[(64, Shared(TwoBits)), (2, Halves)],
        // Scales; codes.
        Format::Nvfp4 => &[(4, Bytes), (32, Words)],
    }
}
