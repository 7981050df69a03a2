//! The formats of under four bits whose weights come from a codebook: `IQ1`, `IQ2` and `IQ3`.
//!
//! They share one scheme. A block is an `f16` scale, called its *unit*, followed by little-endian
//! words of bit fields. It has eight spans of four *octets* (eight weights each). An index selects
//! a codebook entry, or *point*, which gives each weight of an octet a digit. The digit and a sign
//! bit select a level, and a group's levels are scaled by an odd number of steps of the unit. A
//! format only describes where its fields are, so the decoder and the kernel are each written once.

mod points;

use crate::Format;

/// The number of weights that share a field of signs.
pub(crate) const OCTET: usize = 8;

/// A bit field that a block has several of. None straddles two words.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub width: usize,
    /// The first bit, given a span and the field's number within it.
    start: fn(usize, usize) -> usize,
}

impl Field {
    const fn new(width: usize, start: fn(usize, usize) -> usize) -> Self {
        Self { width, start }
    }

    /// The word that holds a span's `item`th field, and the field's first bit in it.
    #[inline(always)]
    pub fn place(self, span: usize, item: usize) -> (usize, usize) {
        let start = (self.start)(span, item);
        (start / 32, start % 32)
    }

    pub const fn mask(self) -> u32 {
        (1 << self.width) - 1
    }
}

/// The four nibbles of a unit that has no bytes of its own, from the lowest.
pub(crate) const SPLIT_SCALE: Field = Field::new(4, |_, i| 396 + 16 * i);

/// One of the formats.
pub(crate) trait Codebook {
    const FORMAT: Format;
    /// The bytes before the words. Without any, the unit is [`SPLIT_SCALE`].
    const UNIT_BYTES: usize = 2;
    /// Digit `i` of a point is the low nibble of its byte `i`, and digit `i + 4` the high one.
    const POINTS: &[u32];
    /// The same points in 16 bits. The digits of the last two bytes lie above those of the first two.
    const PACKED: &[u16];
    /// Whether a point has four digits, so that an octet takes two.
    const HALVED: bool = false;
    /// The level of each digit, then the same with the sign bit set.
    const LEVELS: [i8; 16];
    /// The share of the unit that a step is.
    const STEP: f32;
    /// How many groups of weights in a span have a scale of their own: 1 or 2.
    const GROUPS: usize = 1;

    /// A point's index, or the low bits of it.
    const INDEX: Field;
    /// The rest of the index.
    const UPPER: Option<Field> = None;
    /// An octet's sign bits: one for all, one each, or seven, with an eighth that makes them even.
    const SIGNS: Field;
    /// A group's scale `s`, which stands for `2s + 1` steps.
    const SCALE: Field;
}

/// -1, 0 and 1 in eighths, moved an eighth up or, by the sign bit, down.
const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const IQ2_LEVELS: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);

const fn packed<const N: usize>(points: &[u32; N], is_halved: bool) -> [u16; N] {
    let (mut packed, mut i) = ([0; N], 0);
    while i < N {
        packed[i] = (points[i] | points[i] >> if is_halved { 12 } else { 14 }) as u16;
        i += 1;
    }
    packed
}

const fn signed([a, b, c, d, e, f, g, h]: [i8; 8]) -> [i8; 16] {
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

pub(crate) struct Iq1S;

impl Codebook for Iq1S {
    const FORMAT: Format = Format::Iq1S;
    const POINTS: &[u32] = &points::IQ1;
    const PACKED: &[u16] = &packed(&points::IQ1, Self::HALVED);
    const LEVELS: [i8; 16] = IQ1_LEVELS;
    const STEP: f32 = 0.125;
    const INDEX: Field = Field::new(8, |span, i| 32 * span + 8 * i);
    const UPPER: Option<Field> = Some(Field::new(3, |span, i| 256 + 16 * span + 3 * i));
    const SIGNS: Field = Field::new(1, |span, _| 271 + 16 * span);
    const SCALE: Field = Field::new(3, |span, _| 268 + 16 * span);
}

pub(crate) struct Iq1M;

impl Codebook for Iq1M {
    const FORMAT: Format = Format::Iq1M;
    const UNIT_BYTES: usize = 0;
    const POINTS: &[u32] = &points::IQ1;
    const PACKED: &[u16] = &packed(&points::IQ1, Self::HALVED);
    const LEVELS: [i8; 16] = IQ1_LEVELS;
    const STEP: f32 = 0.125;
    const GROUPS: usize = 2;
    const INDEX: Field = Iq1S::INDEX;
    const UPPER: Option<Field> = Some(Field::new(3, |span, i| 256 + 16 * span + 4 * i));
    const SIGNS: Field = Field::new(1, |span, i| 259 + 16 * span + 4 * i);
    const SCALE: Field = Field::new(3, |span, i| 384 + span / 2 * 16 + span % 2 * 6 + 3 * i);
}

pub(crate) struct Iq2Xxs;

impl Codebook for Iq2Xxs {
    const FORMAT: Format = Format::Iq2Xxs;
    const POINTS: &[u32] = &points::IQ2_XXS;
    const PACKED: &[u16] = &packed(&points::IQ2_XXS, Self::HALVED);
    const LEVELS: [i8; 16] = IQ2_LEVELS;
    const STEP: f32 = 0.125;
    const INDEX: Field = Field::new(8, |span, i| 64 * span + 8 * i);
    const SIGNS: Field = Field::new(7, |span, i| 32 + 64 * span + 7 * i);
    const SCALE: Field = Field::new(4, |span, _| 60 + 64 * span);
}

pub(crate) struct Iq2Xs;

impl Codebook for Iq2Xs {
    const FORMAT: Format = Format::Iq2Xs;
    const POINTS: &[u32] = &points::IQ2_XS;
    const PACKED: &[u16] = &packed(&points::IQ2_XS, Self::HALVED);
    const LEVELS: [i8; 16] = IQ2_LEVELS;
    const STEP: f32 = 0.125;
    const GROUPS: usize = 2;
    const INDEX: Field = Field::new(9, |span, i| 64 * span + 16 * i);
    const SIGNS: Field = Field::new(7, |span, i| 9 + 64 * span + 16 * i);
    const SCALE: Field = Field::new(4, |span, i| 512 + 8 * span + 4 * i);
}

pub(crate) struct Iq2S;

impl Codebook for Iq2S {
    const FORMAT: Format = Format::Iq2S;
    const POINTS: &[u32] = &points::IQ2_S;
    const PACKED: &[u16] = &packed(&points::IQ2_S, Self::HALVED);
    const LEVELS: [i8; 16] = IQ2_LEVELS;
    const STEP: f32 = 0.125;
    const GROUPS: usize = 2;
    const INDEX: Field = Field::new(8, |span, i| 32 * span + 8 * i);
    const UPPER: Option<Field> = Some(Field::new(2, |span, i| 512 + 8 * span + 2 * i));
    const SIGNS: Field = Field::new(8, |span, i| 256 + 32 * span + 8 * i);
    const SCALE: Field = Field::new(4, |span, i| 576 + 8 * span + 4 * i);
}

pub(crate) struct Iq3Xxs;

impl Codebook for Iq3Xxs {
    const FORMAT: Format = Format::Iq3Xxs;
    const POINTS: &[u32] = &points::IQ3_XXS;
    const PACKED: &[u16] = &packed(&points::IQ3_XXS, Self::HALVED);
    const HALVED: bool = true;
    const LEVELS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
    const STEP: f32 = 0.25;
    const INDEX: Field = Field::new(8, |span, i| 64 * span + 8 * i);
    const SIGNS: Field = Field::new(7, |span, i| 512 + 32 * span + 7 * i);
    const SCALE: Field = Field::new(4, |span, _| 540 + 32 * span);
}

pub(crate) struct Iq3S;

impl Codebook for Iq3S {
    const FORMAT: Format = Format::Iq3S;
    const POINTS: &[u32] = &points::IQ3_S;
    const PACKED: &[u16] = &packed(&points::IQ3_S, Self::HALVED);
    const HALVED: bool = true;
    const LEVELS: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);
    const STEP: f32 = 1.0;
    const INDEX: Field = Iq3Xxs::INDEX;
    const UPPER: Option<Field> = Some(Field::new(1, |span, i| 512 + 8 * span + i));
    const SIGNS: Field = Field::new(8, |span, i| 576 + 32 * span + 8 * i);
    const SCALE: Field = Field::new(4, |span, _| 832 + 4 * span);
}
