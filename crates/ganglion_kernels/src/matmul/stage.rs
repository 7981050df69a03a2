//! The common form that every quantized format is unpacked to, for a [batch](super::batch).
//!
//! A stage has a byte for each code, and float scales. Formats whose codes are alike share a
//! [`Form`], and so the code that multiplies them.

use std::{marker::PhantomData, mem::offset_of};

use bytemuck::{Pod, Zeroable, cast};

use super::{
    batch::Prefetcher,
    blocks::{Blocks, Spans},
};
use crate::{
    Format, InputBlock,
    simd::{Dot, Kernel, Simd, unit},
};

/// 32 columns of a panel, as vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Stage {
    pub codes: [[u8; 64]; 8],
    /// For each group.
    pub scales: [Factors; 2],
    pub minima: [Factors; 2],
}

/// A vector of floats, with room to be [zipped](Simd::zip_tokens) with itself.
type Factors = [[u8; 64]; if cfg!(target_arch = "aarch64") { 2 } else { 1 }];

#[inline(always)]
fn set_factors<S: Simd>(simd: S, factors: &mut Factors, values: S::Floats) {
    for (factors, paired) in
        factors[..1 + usize::from(S::PAIRS_TOKENS)].iter_mut().zip(simd.zip_tokens([values; 2]))
    {
        *factors = cast(paired);
    }
}

impl Stage {
    /// Stores two quads of codes, which count from the [`staged_zero`].
    #[inline(always)]
    pub fn set_octet<S: Simd>(&mut self, simd: S, octet: usize, quads: [S::Ints; 2]) {
        self.codes.as_chunks_mut::<2>().0[octet] = cast(simd.zip_tokens(quads));
    }

    #[inline(always)]
    pub fn set_scale<S: Simd>(&mut self, simd: S, group: usize, scale: S::Floats) {
        set_factors(simd, &mut self.scales[group], scale);
    }
}

/// The zero point in a stage of the form `F`. Only instruction sets with 16-bit sums need the codes
/// to stay small. The others use one zero point for all formats, and so need fewer forms.
pub(super) const fn staged_zero<S: Simd, F: Staged>() -> usize {
    match S::STAGED_DOT {
        Dot::Narrow => F::ZERO,
        Dot::Signed => F::Signed::ZERO,
        Dot::Unsigned => F::Unsigned::ZERO,
    }
}

/// Reads a [`Stage`] as a block of one span. The parameters are the constants of [`Spans`].
pub(super) struct Form<const BITS: usize, const ZERO: usize, const GROUPS: usize, const MIN: bool>;

/// Codes that count from `ZERO`.
pub(super) type Symmetric<const BITS: usize, const ZERO: usize, const GROUPS: usize> =
    Form<BITS, ZERO, GROUPS, false>;

/// Codes that count up from a group's minimum.
pub(super) type Asymmetric<const BITS: usize, const GROUPS: usize> = Form<BITS, 0, GROUPS, true>;

/// A form, and those that stand for it where sums have 32 bits.
pub(super) trait Staged: Spans {
    type Unsigned: Spans;
    type Signed: Spans;
}

impl<const BITS: usize, const ZERO: usize, const GROUPS: usize> Staged
    for Symmetric<BITS, ZERO, GROUPS>
{
    type Unsigned = Symmetric<8, 128, GROUPS>;
    type Signed = Symmetric<7, 0, GROUPS>;
}

impl<const BITS: usize, const GROUPS: usize> Staged for Asymmetric<BITS, GROUPS> {
    type Unsigned = Asymmetric<7, GROUPS>;
    type Signed = Asymmetric<7, GROUPS>;
}

impl<const BITS: usize, const ZERO: usize, const GROUPS: usize, const MIN: bool> Spans
    for Form<BITS, ZERO, GROUPS, MIN>
{
    const BITS: usize = BITS;
    const ZERO: usize = ZERO;
    const GROUPS: usize = GROUPS;
    const MINIMA: bool = MIN;

    #[inline(always)]
    fn codes<S: Simd>(simd: S, stage: &[u8], _span: usize, quad: usize) -> S::Ints {
        simd.load_ints(unit(stage, offset_of!(Stage, codes), quad))
    }

    #[inline(always)]
    fn scale<S: Simd>(_simd: S, stage: &[u8], group: usize) -> S::Floats {
        cast(*unit::<64>(stage, offset_of!(Stage, scales) + group * size_of::<Factors>(), 0))
    }

    #[inline(always)]
    fn minimum<S: Simd>(_simd: S, stage: &[u8], group: usize) -> Option<S::Floats> {
        let offset = offset_of!(Stage, minima) + group * size_of::<Factors>();
        Some(cast(*unit::<64>(stage, offset, 0))).filter(|_| MIN)
    }
}

/// A format that can be staged.
pub(super) trait Unpack {
    const FORMAT: Format;

    /// Writes the spans of a panel's `block` in the form `F`, and advances `ahead` once for each.
    fn unpack<S: Simd, F: Staged>(
        simd: S,
        block: &[u8],
        stages: &mut [Stage],
        ahead: &mut Prefetcher,
    );
}

impl<B: Blocks> Unpack for B {
    const FORMAT: Format = <B as Blocks>::FORMAT;

    #[inline(always)]
    fn unpack<S: Simd, F: Staged>(
        simd: S,
        block: &[u8],
        stages: &mut [Stage],
        ahead: &mut Prefetcher,
    ) {
        const {
            assert!(B::BITS <= F::BITS && B::ZERO == F::ZERO);
            assert!(B::GROUPS == F::GROUPS && B::MINIMA == F::MINIMA);
        };
        let change = const { B::ZERO.wrapping_sub(staged_zero::<S, F>()) as u8 };
        for (span, stage) in stages.iter_mut().enumerate() {
            ahead.advance(simd);
            let codes = {
                #[inline(always)]
                |quad| simd.subtract_bytes(B::codes(simd, block, span, quad), change)
            };
            let mut copy = {
                #[inline(always)]
                |octet: usize| {
                    stage.set_octet(simd, octet, [codes(2 * octet), codes(2 * octet + 1)]);
                }
            };
            // Written out, because a loop that stayed a loop would shift by a variable.
            copy(0);
            copy(2);
            copy(1);
            copy(3);
            for group in 0..B::GROUPS {
                stage.set_scale(simd, group, B::scale(simd, block, span * B::GROUPS + group));
                if let Some(minimum) = B::minimum(simd, block, span * B::GROUPS + group) {
                    set_factors(simd, &mut stage.minima[group], minimum);
                }
            }
        }
    }
}

/// Unpacks whole blocks of one panel.
pub(super) struct Unpacking<'a, U, F> {
    pub bytes: &'a [u8],
    pub stages: &'a mut [Stage],
    pub ahead: &'a mut Prefetcher,
    pub formats: PhantomData<(U, F)>,
}

impl<U: Unpack, F: Staged> Kernel for Unpacking<'_, U, F> {
    type Output = ();
    const DOTS: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let size = const { U::FORMAT.group_bytes() };
        let spans = const { U::FORMAT.block_len() / InputBlock::LEN };
        let mut ahead = *self.ahead;
        for (block, stages) in
            self.bytes.chunks_exact(size).zip(self.stages.chunks_exact_mut(spans))
        {
            U::unpack::<S, F>(simd, &block[..size], &mut stages[..spans], &mut ahead);
        }
        *self.ahead = ahead;
    }
}
