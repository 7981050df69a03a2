//! AVX-512 with VNNI: a vector is one register.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Dot, Kernel, LANES, Simd, UNZIP_BYTES, UNZIP_HALVES};

/// Proof that the CPU has these instructions, since only [`Self::detect`] makes one.
///
/// That is all that the `unsafe` blocks below need: none of them accesses memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni"))
        .then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;

    const TOKENS: usize = 6;
    const PAIRS: bool = true;
    const BATCH_FROM: usize = 7;
    const BATCH_PANELS: usize = 4;
    const BATCH_TOKENS: usize = 3;
    const QUERIES: usize = 12;
    const LONGEST_TABLE: usize = 2048;
    const DOT: Dot = Dot::Unsigned;

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` proves that the CPU has these five features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_cvtph_ps(cast(*bytes)) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        cast(self.shift_left(unsafe { _mm512_cvtepu16_epi32(cast(*bytes)) }, 16))
    }

    #[inline(always)]
    fn store(self, values: Self::Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_set1_epi32(value) }
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Self::Ints {
        cast(*bytes)
    }

    #[inline(always)]
    fn load_quarters(self, [a, b, c, d]: [&[u8; 16]; 4]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe {
            let two = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(cast(*a)), cast(*b));
            _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(two, cast(*c)), cast(*d))
        }
    }

    #[inline(always)]
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_cvtepu8_epi32(cast(*bytes)) }
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_cvtepi8_epi32(cast(*bytes)) }
    }

    #[inline(always)]
    fn load_i8_pairs(self, bytes: &[u8; 2 * LANES]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { _mm512_cvtepi8_epi16(cast(*bytes)) }
    }

    #[inline(always)]
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_add_epi32(a, b) }
    }

    #[inline(always)]
    fn mul_add_ints(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        self.add_ints(unsafe { _mm512_mullo_epi32(a, b) }, c)
    }

    #[inline(always)]
    fn and(self, a: Self::Ints, mask: i32) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_and_si512(a, self.splat_int(mask)) }
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_sllv_epi32(a, self.splat_int(bits as i32)) }
    }

    #[inline(always)]
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_srlv_epi32(a, self.splat_int(bits as i32)) }
    }

    #[inline(always)]
    fn convert(self, a: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_cvtepi32_ps(a) }
    }

    #[inline(always)]
    fn round(self, a: Self::Floats) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_cvtps_epi32(a) }
    }

    #[inline(always)]
    fn reinterpret(self, a: Self::Ints) -> Self::Floats {
        cast(a)
    }

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [Self::Ints; 4]) -> [Self::Ints; 4] {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe {
            let front = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
            let back = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
            [
                _mm512_unpacklo_epi64(front[0], front[1]),
                _mm512_unpackhi_epi64(front[0], front[1]),
                _mm512_unpacklo_epi64(back[0], back[1]),
                _mm512_unpackhi_epi64(back[0], back[1]),
            ]
        }
    }

    #[inline(always)]
    fn unzip_halves(self, a: Self::Ints) -> Self::Ints {
        let order = cast([0_u64, 2, 4, 6, 1, 3, 5, 7]);
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { _mm512_permutexvar_epi64(order, _mm512_shuffle_epi8(a, cast([UNZIP_HALVES; 4]))) }
    }

    #[inline(always)]
    fn unzip_bytes(self, a: Self::Ints) -> Self::Ints {
        let order = cast([0_u32, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { _mm512_permutexvar_epi32(order, _mm512_shuffle_epi8(a, cast([UNZIP_BYTES; 4]))) }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { _mm512_shuffle_epi8(cast([table; 4]), bytes) }
    }

    /// An instruction reads 64 entries, and the indices' higher bits choose among its results.
    #[inline(always)]
    fn look_up_pairs(self, table: &[u16], indices: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe {
            let odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
            let upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
            let mut found = indices;
            for (index, part) in table.as_chunks::<256>().0.iter().enumerate() {
                let part: [[__m512i; 2]; 4] = cast(*part);
                let read = {
                    #[inline(always)]
                    |i: usize| _mm512_permutex2var_epi16(part[i][0], indices, part[i][1])
                };
                let entries = _mm512_mask_blend_epi16(
                    upper,
                    _mm512_mask_blend_epi16(odd, read(0), read(1)),
                    _mm512_mask_blend_epi16(odd, read(2), read(3)),
                );
                let within =
                    _mm512_cmpge_epu16_mask(indices, _mm512_set1_epi16(256 * index as i16));
                found = _mm512_mask_blend_epi16(within, found, entries);
            }
            found
        }
    }

    #[inline(always)]
    fn dot(self, sum: Self::Ints, codes: Self::Ints, quads: &[i32; 8], quad: usize) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512 VNNI.
        unsafe { _mm512_dpbusd_epi32(sum, codes, self.splat_int(quads[quad])) }
    }

    #[inline(always)]
    fn dot_lanes(self, sum: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512 VNNI.
        unsafe { _mm512_dpbusd_epi32(sum, codes, x) }
    }

    #[inline(always)]
    fn dot_pairs(self, sum: Self::Ints, pairs: Self::Ints, pair: i32) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512 VNNI.
        unsafe { _mm512_dpwssd_epi32(sum, pairs, self.splat_int(pair)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, once: bool) {
        super::prefetch_x86(address, once);
    }
}
