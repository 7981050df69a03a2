//! AArch64: a vector is four registers. The variants differ only in how they multiply bytes.

#![expect(unsafe_code, reason = "intrinsics")]

mod products;

use std::arch::{aarch64::*, asm};

use bytemuck::cast;
use products::Products;
pub(crate) use products::{DotProd, I8mm, Plain};

use super::{Dot, Kernel, LANES, Simd};

/// NEON, with the byte products of `P`.
///
/// Everything else needs only Armv8.0's NEON, which the target promises. That includes the
/// conversion from half precision.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<P>(P);

impl<P: Products> Neon<P> {
    pub(crate) fn detect() -> Option<Self> {
        P::detect().map(Self)
    }
}

type Ints = [int32x4_t; 4];

/// The four registers of a vector, from an expression of their index.
///
/// The expression may call intrinsics that access no memory. Any that needs more than NEON takes a
/// [`Products`] value in scope that proves it.
macro_rules! each {
    ($index:ident => $register:expr) => {{
        let register = {
            #[inline(always)]
            // SAFETY: the CPU has the instructions, which touch only registers, as stated above.
            |$index: usize| unsafe { $register }
        };
        [register(0), register(1), register(2), register(3)]
    }};
}
use each;

impl<P: Products> Simd for Neon<P> {
    type Floats = [float32x4_t; 4];
    type Ints = Ints;

    const TOKENS: usize = P::TOKENS;
    const FLOAT_TOKENS: usize = 6;
    const BATCH_FROM: usize = P::BATCH_FROM;
    const BATCH_TOKENS: usize = P::BATCH_TOKENS;
    const QUERIES: usize = 6;
    const WHOLE_LINE_QUERIES: usize = 2;
    const DOT: Dot = P::DOT;
    const STAGED_DOT: Dot = if matches!(P::DOT, Dot::Narrow) { Dot::Narrow } else { Dot::Signed };
    const PAIRS_TOKENS: bool = P::PAIRS_TOKENS;
    const SPLITS: bool = !matches!(P::DOT, Dot::Narrow);

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        if const { K::DOTS } { self.0.run(kernel) } else { Plain.run(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: the target has NEON, and this touches only registers.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        let halves: [uint16x8_t; 2] = cast(*bytes);
        each!(i => {
            let eight = vreinterpretq_f16_u16(halves[i / 2]);
            if i.is_multiple_of(2) { vcvt_f32_f16(vget_low_f16(eight)) } else { vcvt_high_f32_f16(eight) }
        })
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        cast(zip_halves([cast(opaque(cast([0; 4]))); 2], cast(*bytes)))
    }

    #[inline(always)]
    fn store(self, values: Self::Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        each!(i => vaddq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        each!(i => vsubq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        each!(i => vmaxq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        each!(i => vmulq_f32(a[i], b[i]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        each!(i => vfmaq_f32(c[i], a[i], b[i]))
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        // SAFETY: the target has NEON, and this touches only registers.
        [unsafe { vdupq_n_s32(value) }; 4]
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Ints {
        cast(*bytes)
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Ints {
        // Only the first register is used, and the optimiser drops the work on the others.
        [cast(*bytes); 4]
    }

    #[inline(always)]
    fn spread(self, bytes: Ints) -> Ints {
        self.load_u8(&cast(bytes[0]))
    }

    /// Interleaves with zeros, since a core has more pipes for that than for widening shifts.
    #[inline(always)]
    fn load_u8(self, bytes: &[u8; LANES]) -> Ints {
        let (bytes, zeros) = (cast(*bytes), opaque(cast([0; 4])));
        // SAFETY: the target has NEON, and this touches only registers.
        let halves = unsafe { [vzip1q_u8(bytes, cast(zeros)), vzip2q_u8(bytes, cast(zeros))] };
        cast(zip_halves(cast(halves), [cast(zeros); 2]))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> Ints {
        let halves: [int8x8_t; 2] = cast(*bytes);
        // SAFETY: the target has NEON, and this touches only registers.
        let halves: [int16x4_t; 4] = cast(unsafe { [vmovl_s8(halves[0]), vmovl_s8(halves[1])] });
        each!(i => vmovl_s16(halves[i]))
    }

    #[inline(always)]
    fn load_i8_pairs(self, bytes: &[u8; 2 * LANES]) -> Ints {
        let quarters: [int8x8_t; 4] = cast(*bytes);
        cast(each!(i => vmovl_s8(quarters[i])))
    }

    #[inline(always)]
    fn add_ints(self, a: Ints, b: Ints) -> Ints {
        each!(i => vaddq_s32(a[i], b[i]))
    }

    #[inline(always)]
    fn mul_add_ints(self, a: Ints, b: Ints, c: Ints) -> Ints {
        each!(i => vmlaq_s32(c[i], a[i], b[i]))
    }

    #[inline(always)]
    fn and(self, a: Ints, mask: i32) -> Ints {
        each!(i => vandq_s32(a[i], vdupq_n_s32(mask)))
    }

    #[inline(always)]
    fn or(self, a: Ints, b: Ints) -> Ints {
        each!(i => vorrq_s32(a[i], b[i]))
    }

    #[inline(always)]
    fn shift_left(self, a: Ints, bits: usize) -> Ints {
        each!(i => vshlq_s32(a[i], vdupq_n_s32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, a: Ints, bits: usize) -> Ints {
        cast(each!(i => vshlq_u32(cast(a[i]), vdupq_n_s32(-(bits as i32)))))
    }

    #[inline(always)]
    fn field(self, a: Ints, from: usize, width: usize, to: usize) -> Ints {
        // Shifting bytes, and not lanes, leaves their top bits with nothing to mask.
        let (shift, mask) = (to as i8 - from as i8, super::mask(width, to) as u8);
        cast(each!(i => vandq_u8(vshlq_u8(cast(a[i]), vdupq_n_s8(shift)), vdupq_n_u8(mask))))
    }

    #[inline(always)]
    fn subtract_bytes(self, a: Ints, zero: u8) -> Ints {
        cast(each!(i => vsubq_u8(cast(a[i]), vdupq_n_u8(zero))))
    }

    #[inline(always)]
    fn convert(self, a: Ints) -> Self::Floats {
        each!(i => vcvtq_f32_s32(a[i]))
    }

    #[inline(always)]
    fn round(self, a: Self::Floats) -> Ints {
        each!(i => vcvtnq_s32_f32(a[i]))
    }

    #[inline(always)]
    fn reinterpret(self, a: Ints) -> Self::Floats {
        cast(a)
    }

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Ints; 4]) -> [Ints; 4] {
        let even: [[int64x2_t; 4]; 2] =
            cast([each!(i => vtrn1q_s32(a[i], b[i])), each!(i => vtrn1q_s32(c[i], d[i]))]);
        let odd: [[int64x2_t; 4]; 2] =
            cast([each!(i => vtrn2q_s32(a[i], b[i])), each!(i => vtrn2q_s32(c[i], d[i]))]);
        cast([
            each!(i => vtrn1q_s64(even[0][i], even[1][i])),
            each!(i => vtrn1q_s64(odd[0][i], odd[1][i])),
            each!(i => vtrn2q_s64(even[0][i], even[1][i])),
            each!(i => vtrn2q_s64(odd[0][i], odd[1][i])),
        ])
    }

    #[inline(always)]
    fn unzip_halves(self, a: Ints) -> Ints {
        let a: [uint16x8_t; 4] = cast(a);
        cast(each!(i => {
            let (front, back) = (a[i % 2 * 2], a[i % 2 * 2 + 1]);
            if i < 2 { vuzp1q_u16(front, back) } else { vuzp2q_u16(front, back) }
        }))
    }

    #[inline(always)]
    fn unzip_bytes(self, a: Ints) -> Ints {
        let halves: [[uint8x16_t; 2]; 2] = cast(self.unzip_halves(a));
        cast(each!(i => {
            let [front, back] = halves[i / 2];
            if i.is_multiple_of(2) { vuzp1q_u8(front, back) } else { vuzp2q_u8(front, back) }
        }))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Ints) -> Ints {
        cast(each!(i => vqtbl1q_u8(cast(table), cast(bytes[i]))))
    }

    #[inline(always)]
    fn dot(self, sum: Ints, codes: Ints, quads: &[i32; 8], quad: usize) -> Ints {
        self.0.dot(sum, codes, cast::<_, [int32x4_t; 2]>(*quads)[quad / 4], quad % 4)
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        self.0.dot_lanes(sum, codes, x)
    }

    #[inline(always)]
    fn dot_pairs(self, sum: Ints, pairs: Ints, pair: i32) -> Ints {
        // Without `opaque`, the loads and shuffles would be merged into `ld2`, which is slower.
        let pairs: [int16x8_t; 4] = cast(pairs.map(opaque));
        let low = each!(i => vuzp1q_s16(pairs[i & 2], pairs[i | 1]));
        let high = each!(i => vuzp2q_s16(pairs[i & 2], pairs[i | 1]));
        let pair = opaque(self.splat_int(pair)[0]);
        let sum = [0, 1, 2, 3].map(|i| smlal_by(sum[i], low[i], i % 2, (pair, 0)));
        [0, 1, 2, 3].map(|i| smlal_by(sum[i], high[i], i % 2, (pair, 1)))
    }

    #[inline(always)]
    fn split_pairs(self, [a, b]: [Ints; 2]) -> [Ints; 2] {
        let [a, b]: [[uint8x16_t; 4]; 2] = cast([a, b]);
        let low = each!(i => vtrn1q_u8(a[i], b[i]));
        // A low byte that reads as negative has borrowed from the high one.
        cast([each!(i => vsraq_n_u8::<7>(vtrn2q_u8(a[i], b[i]), low[i])), low])
    }

    #[inline(always)]
    fn widen(self, sum: Ints) -> Ints {
        if P::DOT == Dot::Narrow { each!(i => vpaddlq_s16(cast(sum[i]))) } else { sum }
    }

    #[inline(always)]
    fn zip_tokens<V: bytemuck::Pod>(self, two: [V; 2]) -> [V; 2] {
        cast(P::zip_tokens(cast(two)))
    }

    #[inline(always)]
    fn unzip_tokens(self, two: [Self::Floats; 2]) -> [Self::Floats; 2] {
        cast(P::unzip_tokens(cast(two)))
    }

    #[inline(always)]
    fn dot_two(
        self,
        sums: [Ints; 2],
        codes: [Ints; 2],
        x: [&[i32; 8]; 2],
        quad: usize,
    ) -> [Ints; 2] {
        let x: [[int32x4_t; 2]; 2] = cast([*x[0], *x[1]]);
        self.0.dot_two(sums, codes, [x[0][quad / 4], x[1][quad / 4]], quad % 4)
    }

    #[inline(always)]
    fn register_barrier(self, totals: &mut [Self::Floats]) {
        for total in totals.as_flattened_mut() {
            // SAFETY: the assembly is only a comment.
            unsafe {
                asm!("/* {:v} */", inout(vreg) * total, options(nomem, nostack, preserves_flags));
            }
        }
        // SAFETY: the assembly is empty.
        unsafe { asm!("", options(nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, _once: bool) {
        // SAFETY: a prefetch never faults, and changes nothing that the program can see.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        }
    }
}

/// Makes sixteen lanes from their `low` and `high` halves.
#[inline(always)]
fn zip_halves(low: [uint16x8_t; 2], high: [uint16x8_t; 2]) -> [uint16x8_t; 4] {
    each!(i => {
        let (low, high) = (low[i / 2], high[i / 2]);
        if i.is_multiple_of(2) { vzip1q_u16(low, high) } else { vzip2q_u16(low, high) }
    })
}

/// Hides where a register came from, to keep the optimiser from a slower way of making it.
#[inline(always)]
fn opaque(mut register: int32x4_t) -> int32x4_t {
    // SAFETY: the assembly is only a comment.
    unsafe {
        asm!("/* {:v} */", inout(vreg) register, options(pure, nomem, nostack, preserves_flags));
    }
    register
}

/// Adds to four sums one `half` of `halves`, times one `lane` of a `pair`.
///
/// The optimiser would regroup the intrinsic's additions, and spill to do so.
#[inline(always)]
fn smlal_by(
    mut sum: int32x4_t,
    halves: int16x8_t,
    half: usize,
    (pair, lane): (int32x4_t, usize),
) -> int32x4_t {
    macro_rules! emit {
        ($instruction:literal) => {
            // SAFETY: Armv8.0 has the instruction, which touches only its operands.
            unsafe {
                asm!($instruction, inout(vreg) sum, in(vreg) halves, in(vreg_low16) pair,
                    options(nomem, nostack, preserves_flags))
            }
        };
    }
    match (half, lane) {
        (0, 0) => emit!("smlal {:v}.4s, {:v}.4h, {:v}.h[0]"),
        (0, _) => emit!("smlal {:v}.4s, {:v}.4h, {:v}.h[1]"),
        (_, 0) => emit!("smlal2 {:v}.4s, {:v}.8h, {:v}.h[0]"),
        (_, _) => emit!("smlal2 {:v}.4s, {:v}.8h, {:v}.h[1]"),
    }
    sum
}
