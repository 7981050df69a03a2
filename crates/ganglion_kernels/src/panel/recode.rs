//! The parts of a block whose layout in a panel differs from GGUF's.
//!
//! GGUF's blocks of 256 share each byte of codes among several spans of 32 weights, so a kernel
//! would shift by an amount that depends on the span. Here a span has bytes of its own:
//!
//! | Bits of a code | Weight | Is at bit | Of the span's byte |
//! |---|---|---|---|
//! | 4 | `16h + i` | `4h` | `i` |
//! | 2 | `16u + 4q + j` | `2q` | `4u + j` |
//! | 1 | `4q + j` | `q` | `j` |
//!
//! Bits move only within a row, so the same steps serve one row's words and vectors of sixteen.

use crate::simd::Simd;

/// Arithmetic on the 32-bit words of one row, or of a row in each lane.
pub(super) trait Words: Copy {
    type Word: Copy;

    /// Replaces the `mask` bits of `word` with those of `from << shift`. A negative shift is to the
    /// right.
    fn insert(self, word: Self::Word, mask: u32, from: Self::Word, shift: isize) -> Self::Word;
}

#[derive(Clone, Copy)]
pub(super) struct OneRow;

impl Words for OneRow {
    type Word = u32;

    #[inline(always)]
    fn insert(self, word: u32, mask: u32, from: u32, shift: isize) -> u32 {
        word & !mask | if shift < 0 { from >> -shift } else { from << shift } & mask
    }
}

impl<S: Simd> Words for S {
    type Word = S::Ints;

    #[inline(always)]
    fn insert(self, word: S::Ints, mask: u32, from: S::Ints, shift: isize) -> S::Ints {
        let bits = shift.unsigned_abs();
        let moved =
            if shift < 0 { self.shift_right(from, bits) } else { self.shift_left(from, bits) };
        self.select(mask, moved, word)
    }
}

/// How GGUF shares a run of 32 bytes among spans.
#[derive(Clone, Copy)]
pub(super) enum Codes {
    /// Byte `i` has weight `i` of eight spans.
    OneBit,
    /// Byte `i` has weight `i` of four spans.
    TwoBits,
    /// Byte `i` has weight `i` of two spans.
    FourBits,
    /// The same, but of four spans one run has the first and third, and the next run the others.
    AlternateFourBits,
}

impl Codes {
    /// Gives each span of a run bytes of its own, or with `UNDO` shares them out again.
    #[inline(always)]
    pub fn recode<const UNDO: bool, W: Words>(self, words: W, run: [W::Word; 8]) -> [W::Word; 8] {
        let [a, b, c, d, e, f, g, h] = run;
        match self {
            Self::OneBit => transpose(words, run),
            Self::TwoBits if UNDO => {
                let ([a, b, c, d], [e, f, g, h]) =
                    (transpose(words, [a, c, e, g]), transpose(words, [b, d, f, h]));
                [a, b, c, d, e, f, g, h]
            }
            Self::TwoBits => {
                let [a, b, c, d] = transpose(words, [a, b, c, d]);
                let [e, f, g, h] = transpose(words, [e, f, g, h]);
                [a, e, b, f, c, g, d, h]
            }
            Self::FourBits | Self::AlternateFourBits => {
                let ([a, e], [b, f]) = (transpose(words, [a, e]), transpose(words, [b, f]));
                let ([c, g], [d, h]) = (transpose(words, [c, g]), transpose(words, [d, h]));
                [a, b, c, d, e, f, g, h]
            }
        }
    }

    /// Where the halves of a recoded `run` lie in the field, counted in pieces of 16 bytes.
    #[inline(always)]
    pub fn places(self, run: usize) -> [usize; 2] {
        match self {
            Self::AlternateFourBits => [run / 2 * 4 + run % 2, run / 2 * 4 + run % 2 + 2],
            _ => [2 * run, 2 * run + 1],
        }
    }
}

/// How many bits a code has, in a word that holds consecutive weights' codes in order.
#[derive(Clone, Copy)]
pub(super) enum CodeWidth {
    One,
    Two,
}

impl CodeWidth {
    /// Moves code `4q + j` to place `q` of byte `j`, or with `UNDO` back. That rearranges the five
    /// binary digits of a bit's position, by swaps of two digits.
    #[inline(always)]
    pub fn recode<const UNDO: bool, W: Words>(self, words: W, word: W::Word) -> W::Word {
        match self {
            Self::One => swap_digits::<UNDO, W, 4>(words, [(0, 2), (1, 3), (2, 4), (3, 4)], word),
            Self::Two => swap_digits::<UNDO, W, 2>(words, [(1, 3), (2, 4)], word),
        }
    }
}

#[inline(always)]
fn swap_digits<const UNDO: bool, W: Words, const N: usize>(
    words: W,
    swaps: [(u32, u32); N],
    mut word: W::Word,
) -> W::Word {
    for step in 0..N {
        let (low, high) = swaps[if UNDO { N - 1 - step } else { step }];
        let (rising, shift) =
            (!low_fields(1 << low) & low_fields(1 << high), (1 << high) - (1 << low));
        let lowered = words.insert(word, rising, word, -shift);
        word = words.insert(lowered, rising << shift, word, shift);
    }
    word
}

/// With each byte cut into `N` fields, swaps field `i` of word `j` with field `j` of word `i`.
#[inline(always)]
fn transpose<const N: usize, W: Words>(words: W, mut square: [W::Word; N]) -> [W::Word; N] {
    for level in 0..N.ilog2() {
        let (step, width) = (1 << level, (8 / N as isize) << level);
        for i in 0..N {
            if i & step == 0 {
                let (a, b) = (square[i], square[i + step]);
                square[i] = words.insert(a, !low_fields(width), b, width);
                square[i + step] = words.insert(b, low_fields(width), a, -width);
            }
        }
    }
    square
}

/// Every other field of this `width`, from the lowest.
#[inline(always)]
const fn low_fields(width: isize) -> u32 {
    u32::MAX / ((1 << width) + 1)
}
