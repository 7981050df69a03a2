//! Three generations of 8-bit multiply instructions. Stable Rust has no intrinsics for the later
//! two.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Dot, Ints, Kernel, Neon, each, opaque};

/// The part of [`Simd`](super::Simd) that depends on the CPU's extensions.
///
/// A value proves that the CPU has them: only [`Self::detect`] makes one that needs any.
/// Inputs come as a register `x` of four quads, and the `lane` of the first to use.
pub(crate) trait Products: Copy {
    const TOKENS: usize;
    const DOT: Dot;
    const BATCH_FROM: usize;
    const BATCH_TOKENS: usize = 2;
    const PAIRS_TOKENS: bool = false;

    fn detect() -> Option<Self>;
    fn run<K: Kernel>(self, kernel: K) -> K::Output;
    fn dot(self, sum: Ints, codes: Ints, x: int32x4_t, lane: usize) -> Ints;
    fn dot_lanes(self, sum: Ints, codes: Ints, x: Ints) -> Ints;

    #[inline(always)]
    fn zip_tokens(two: [Ints; 2]) -> [Ints; 2] {
        two
    }

    #[inline(always)]
    fn unzip_tokens(two: [Ints; 2]) -> [Ints; 2] {
        two
    }

    #[inline(always)]
    fn dot_two(
        self,
        sums: [Ints; 2],
        codes: [Ints; 2],
        x: [int32x4_t; 2],
        lane: usize,
    ) -> [Ints; 2] {
        let sums =
            [self.dot(sums[0], codes[0], x[0], lane), self.dot(sums[1], codes[0], x[1], lane)];
        [self.dot(sums[0], codes[1], x[0], lane + 1), self.dot(sums[1], codes[1], x[1], lane + 1)]
    }
}

/// Armv8.0, with widening multiplications.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plain;

impl Products for Plain {
    const TOKENS: usize = 2;
    const DOT: Dot = Dot::Narrow;
    const BATCH_FROM: usize = 12;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(Neon(self))
    }

    #[inline(always)]
    fn dot(self, sum: Ints, codes: Ints, x: int32x4_t, lane: usize) -> Ints {
        // Parting each row's first two codes from its last two lets both add to the same sums.
        let (codes, x): ([int16x8_t; 4], [i16; 8]) = (cast(codes), cast(x));
        // SAFETY: the target has NEON, and this touches only registers.
        let (front, back) = unsafe { (vdupq_n_s16(x[2 * lane]), vdupq_n_s16(x[2 * lane + 1])) };
        let sum = each!(i => smlal(sum[i], vuzp1q_s16(codes[i & 2], codes[i | 1]), front, i % 2));
        each!(i => smlal(sum[i], vuzp2q_s16(codes[i & 2], codes[i | 1]), back, i % 2))
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        let (codes, x): ([int16x8_t; 4], [int16x8_t; 4]) = (cast(codes), cast(x));
        let front = each!(i => vuzp1q_s16(x[i & 2], x[i | 1]));
        let sum =
            each!(i => smlal(sum[i], vuzp1q_s16(codes[i & 2], codes[i | 1]), front[i], i % 2));
        let back = each!(i => vuzp2q_s16(x[i & 2], x[i | 1]));
        each!(i => smlal(sum[i], vuzp2q_s16(codes[i & 2], codes[i | 1]), back[i], i % 2))
    }
}

/// Adds to eight sums of 16 bits the products of one `half` of the bytes of `a` and `b`.
///
/// The optimiser would regroup the intrinsic's additions, and spill to do so.
#[inline(always)]
fn smlal(mut sum: int32x4_t, a: int16x8_t, b: int16x8_t, half: usize) -> int32x4_t {
    // SAFETY: Armv8.0 has both instructions, which touch only their operands.
    unsafe {
        if half == 1 {
            asm!("smlal2 {:v}.8h, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
                options(nomem, nostack, preserves_flags));
        } else {
            asm!("smlal {:v}.8h, {:v}.8b, {:v}.8b", inout(vreg) sum, in(vreg) a, in(vreg) b,
                options(nomem, nostack, preserves_flags));
        }
    }
    sum
}

/// Defines `$instruction(sum, codes, x, lane)`, the dot product by one element.
macro_rules! by_element {
    ($instruction:ident, $feature:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $instruction(mut sum: int32x4_t, codes: int32x4_t, x: int32x4_t, lane: usize) -> int32x4_t {
            match lane {
                0 => by_element!($instruction, sum, codes, x, 0),
                1 => by_element!($instruction, sum, codes, x, 1),
                2 => by_element!($instruction, sum, codes, x, 2),
                _ => by_element!($instruction, sum, codes, x, 3),
            }
            sum
        }
    };
    ($instruction:ident, $sum:ident, $codes:ident, $x:ident, $lane:literal) => {
        // SAFETY: the function's feature has this instruction, which touches only its operands.
        unsafe {
            asm!(concat!(stringify!($instruction), " {:v}.4s, {:v}.16b, {:v}.4b[", $lane, "]"),
                inout(vreg) $sum, in(vreg) $codes, in(vreg) $x,
                options(nomem, nostack, preserves_flags))
        }
    };
}

by_element!(sdot, "dotprod");
by_element!(usdot, "i8mm");

/// Defines `$name(sum, codes, x)`, the dot product of each lane with its own.
macro_rules! by_lane {
    ($name:ident, $instruction:literal, $feature:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
            // SAFETY: the function's feature has this instruction, which touches only its operands.
            unsafe {
                asm!(concat!($instruction, " {:v}.4s, {:v}.16b, {:v}.16b"),
                    inout(vreg) sum, in(vreg) codes, in(vreg) x,
                    options(nomem, nostack, preserves_flags));
            }
            sum
        }
    };
}

by_lane!(sdot_lanes, "sdot", "dotprod");
by_lane!(usdot_lanes, "usdot", "i8mm");

/// `sdot`, which most cores since the Cortex-A55 and A75 have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DotProd(());

impl Products for DotProd {
    const TOKENS: usize = 3;
    const DOT: Dot = Dot::Signed;
    const BATCH_FROM: usize = 12;
    const BATCH_TOKENS: usize = 3;

    fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<K: Kernel>(products: DotProd, kernel: K) -> K::Output {
            kernel.run(Neon(products))
        }
        // SAFETY: `self` proves that the CPU has this feature.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn dot(self, sum: Ints, codes: Ints, x: int32x4_t, lane: usize) -> Ints {
        // `self` proves that the CPU has `sdot`.
        each!(i => sdot(sum[i], codes[i], x, lane))
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        // `self` proves that the CPU has `sdot`.
        each!(i => sdot_lanes(sum[i], codes[i], x[i]))
    }
}

/// `usdot`, and `smmla`, which does the work of two.
///
/// `smmla` multiplies two rows by two tokens over two quads. Weaving two vectors lane by lane
/// gives its operand from two quads of codes, and the order of its result from two tokens' sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct I8mm(());

impl Products for I8mm {
    const TOKENS: usize = 3;
    const DOT: Dot = Dot::Unsigned;
    const BATCH_FROM: usize = 8;
    const PAIRS_TOKENS: bool = true;

    fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("i8mm").then_some(Self(()))
    }

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "i8mm")]
        fn enabled<K: Kernel>(products: I8mm, kernel: K) -> K::Output {
            kernel.run(Neon(products))
        }
        // SAFETY: `self` proves that the CPU has this feature.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn dot(self, sum: Ints, codes: Ints, x: int32x4_t, lane: usize) -> Ints {
        // `self` proves that the CPU has `usdot`.
        each!(i => usdot(sum[i], codes[i], x, lane))
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        // `self` proves that the CPU has `usdot`.
        each!(i => usdot_lanes(sum[i], codes[i], x[i]))
    }

    #[inline(always)]
    fn zip_tokens([a, b]: [Ints; 2]) -> [Ints; 2] {
        // Without `opaque`, these would be merged with their stores into `st2`, which is slower.
        [each!(i => opaque(vzip1q_s32(a[i], b[i]))), each!(i => opaque(vzip2q_s32(a[i], b[i])))]
    }

    #[inline(always)]
    fn unzip_tokens([a, b]: [Ints; 2]) -> [Ints; 2] {
        [each!(i => vuzp1q_s32(a[i], b[i])), each!(i => vuzp2q_s32(a[i], b[i]))]
    }

    #[inline(always)]
    fn dot_two(
        self,
        sums: [Ints; 2],
        codes: [Ints; 2],
        x: [int32x4_t; 2],
        lane: usize,
    ) -> [Ints; 2] {
        let [a, b] = cast(x);
        // SAFETY: the target has NEON, and this touches only registers.
        let x = cast(unsafe { if lane == 0 { vzip1q_s64(a, b) } else { vzip2q_s64(a, b) } });
        // `self` proves that the CPU has `smmla`.
        [
            each!(i => smmla(sums[0][i], codes[0][i], x)),
            each!(i => smmla(sums[1][i], codes[1][i], x)),
        ]
    }
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sum: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: the function's feature has this instruction, which touches only its operands.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) codes, in(vreg) x,
            options(nomem, nostack, preserves_flags));
    }
    sum
}
