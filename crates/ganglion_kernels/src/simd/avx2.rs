//! AVX2 with FMA and F16C: a vector is two registers.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{Dot, Kernel, LANES, Simd, UNZIP_BYTES, UNZIP_HALVES, unit};

/// Proof that the CPU has these instructions, since only [`Self::detect`] makes one.
///
/// That is all that the `unsafe` blocks below need: none of them accesses memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];

    const TOKENS: usize = 4;
    const BATCH_FROM: usize = 9;
    const QUERIES: usize = 6;
    const WHOLE_LINE_QUERIES: usize = 2;
    const DOT: Dot = Dot::Narrow;

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` proves that the CPU has these three features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        let halves: [__m128i; 2] = cast(*bytes);
        // SAFETY: `self` proves that the CPU has F16C.
        unsafe { [_mm256_cvtph_ps(halves[0]), _mm256_cvtph_ps(halves[1])] }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        let halves: [__m128i; 2] = cast(*bytes);
        cast(self.shift_left(
            // SAFETY: `self` proves that the CPU has AVX2.
            unsafe { [_mm256_cvtepu16_epi32(halves[0]), _mm256_cvtepu16_epi32(halves[1])] },
            16,
        ))
    }

    #[inline(always)]
    fn store(self, values: Self::Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_sub_ps(a[0], b[0]), _mm256_sub_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has FMA.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        [unsafe { _mm256_set1_epi32(value) }; 2]
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Self::Ints {
        cast(*bytes)
    }

    #[inline(always)]
    fn load_quarters(self, [a, b, c, d]: [&[u8; 16]; 4]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_setr_m128i(cast(*a), cast(*b)), _mm256_setr_m128i(cast(*c), cast(*d))] }
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Ints {
        let halves: [i64; 2] = cast(*bytes);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            [
                _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[0])),
                _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[1])),
            ]
        }
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Ints {
        let halves: [i64; 2] = cast(*bytes);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            [
                _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[0])),
                _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[1])),
            ]
        }
    }

    #[inline(always)]
    fn load_i8_pairs(self, bytes: &[u8; 2 * LANES]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            [
                _mm256_cvtepi8_epi16(cast(*unit::<16>(bytes, 0, 0))),
                _mm256_cvtepi8_epi16(cast(*unit::<16>(bytes, 0, 1))),
            ]
        }
    }

    #[inline(always)]
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_add_epi32(a[0], b[0]), _mm256_add_epi32(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul_add_ints(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        self.add_ints(
            // SAFETY: `self` proves that the CPU has AVX2.
            unsafe { [_mm256_mullo_epi32(a[0], b[0]), _mm256_mullo_epi32(a[1], b[1])] },
            c,
        )
    }

    #[inline(always)]
    fn and(self, a: Self::Ints, mask: i32) -> Self::Ints {
        let [mask, _] = self.splat_int(mask);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_and_si256(a[0], mask), _mm256_and_si256(a[1], mask)] }
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_or_si256(a[0], b[0]), _mm256_or_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints {
        let [bits, _] = self.splat_int(bits as i32);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_sllv_epi32(a[0], bits), _mm256_sllv_epi32(a[1], bits)] }
    }

    #[inline(always)]
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints {
        let [bits, _] = self.splat_int(bits as i32);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_srlv_epi32(a[0], bits), _mm256_srlv_epi32(a[1], bits)] }
    }

    #[inline(always)]
    fn convert(self, a: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_cvtepi32_ps(a[0]), _mm256_cvtepi32_ps(a[1])] }
    }

    #[inline(always)]
    fn round(self, a: Self::Floats) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1])] }
    }

    #[inline(always)]
    fn reinterpret(self, a: Self::Ints) -> Self::Floats {
        cast(a)
    }

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Self::Ints; 4]) -> [Self::Ints; 4] {
        let mut out = [a; 4];
        for i in 0..2 {
            // SAFETY: `self` proves that the CPU has AVX2.
            unsafe {
                let front = [_mm256_unpacklo_epi32(a[i], b[i]), _mm256_unpacklo_epi32(c[i], d[i])];
                let back = [_mm256_unpackhi_epi32(a[i], b[i]), _mm256_unpackhi_epi32(c[i], d[i])];
                out[0][i] = _mm256_unpacklo_epi64(front[0], front[1]);
                out[1][i] = _mm256_unpackhi_epi64(front[0], front[1]);
                out[2][i] = _mm256_unpacklo_epi64(back[0], back[1]);
                out[3][i] = _mm256_unpackhi_epi64(back[0], back[1]);
            }
        }
        out
    }

    #[inline(always)]
    fn unzip_halves(self, [a, b]: Self::Ints) -> Self::Ints {
        let within = cast([UNZIP_HALVES; 2]);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let (a, b) = (_mm256_shuffle_epi8(a, within), _mm256_shuffle_epi8(b, within));
            [
                _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_unpacklo_epi64(a, b)),
                _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_unpackhi_epi64(a, b)),
            ]
        }
    }

    #[inline(always)]
    fn unzip_bytes(self, [a, b]: Self::Ints) -> Self::Ints {
        let (within, order) = (cast([UNZIP_BYTES; 2]), cast([0_u32, 4, 1, 5, 2, 6, 3, 7]));
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let (a, b) = (_mm256_shuffle_epi8(a, within), _mm256_shuffle_epi8(b, within));
            let (a, b) =
                (_mm256_permutevar8x32_epi32(a, order), _mm256_permutevar8x32_epi32(b, order));
            let (even, odd) = (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
            [
                _mm256_permute2x128_si256::<0x20>(even, odd),
                _mm256_permute2x128_si256::<0x31>(even, odd),
            ]
        }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Self::Ints) -> Self::Ints {
        let table = cast([table; 2]);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_shuffle_epi8(table, bytes[0]), _mm256_shuffle_epi8(table, bytes[1])] }
    }

    #[inline(always)]
    fn dot(self, sum: Self::Ints, codes: Self::Ints, quads: &[i32; 8], quad: usize) -> Self::Ints {
        self.dot_lanes(sum, codes, self.splat_int(quads[quad]))
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            [
                pin(_mm256_add_epi16(sum[0], _mm256_maddubs_epi16(codes[0], x[0]))),
                pin(_mm256_add_epi16(sum[1], _mm256_maddubs_epi16(codes[1], x[1]))),
            ]
        }
    }

    #[inline(always)]
    fn widen(self, sum: Self::Ints) -> Self::Ints {
        let [ones, _] = self.splat_int(0x0001_0001);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_madd_epi16(sum[0], ones), _mm256_madd_epi16(sum[1], ones)] }
    }

    #[inline(always)]
    fn dot_pairs(self, sum: Self::Ints, pairs: Self::Ints, pair: i32) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let [pair, _] = self.splat_int(pair);
            [
                pin(_mm256_add_epi32(sum[0], _mm256_madd_epi16(pairs[0], pair))),
                pin(_mm256_add_epi32(sum[1], _mm256_madd_epi16(pairs[1], pair))),
            ]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, once: bool) {
        super::prefetch_x86(address, once);
    }
}

/// Hides a running sum from the optimiser, which would otherwise regroup a tile's additions token
/// by token, and spill all the codes to do so.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
