//! Sixteen lanes, whatever the instruction set.
//!
//! Kernels are written once against [`Simd`]. Every operation gives the same bits in every
//! implementation, so the scalar one is an exact twin of the others.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod scalar;

/// The number of lanes in a vector.
pub(crate) const LANES: usize = 16;

/// An instruction set. A value of this type proves that the CPU has it.
pub(crate) trait Simd: Copy {
    /// An `f32` in each lane.
    type Floats: Copy;
    /// An `i32`, or four bytes, in each lane.
    type Ints: Copy;

    /// How many tokens share a pass over the weights, as far as the registers go.
    const TOKENS: usize;
    /// Whether there are registers for two panels in such a pass.
    const PAIRS: bool;
    /// How many queries share a pass over keys or values.
    const QUERIES: usize;
    /// Whether [`Self::dot`] sums in 16 bits, and so must be widened before it overflows.
    const NARROW: bool;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn run<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats) -> [f32; LANES];
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Self::Ints;
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Ints;
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, mask: i32) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    fn convert(self, a: Self::Ints) -> Self::Floats;
    fn reinterpret(self, a: Self::Ints) -> Self::Floats;

    /// Adds to each lane of `sum` its four unsigned `codes` times the four signed bytes of `quad`.
    fn dot(self, sum: Self::Ints, codes: Self::Ints, quad: i32) -> Self::Ints;

    /// Turns a sum made by [`Self::dot`] into an `i32` in each lane.
    #[inline(always)]
    fn widen(self, sum: Self::Ints) -> Self::Ints {
        sum
    }

    /// Hints that `address` will soon be read. Any address is allowed.
    ///
    /// What is read only `once` is kept from pushing other data out of the outer caches.
    #[inline(always)]
    fn prefetch(self, _address: *const u8, _once: bool) {}
}

/// Work that is generic over the instruction set.
pub(crate) trait Kernel {
    type Output;

    /// Must be `#[inline(always)]`, like all that it calls, to be compiled with the caller's features.
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// The `index`th run of `N` bytes after `offset`.
#[inline(always)]
pub(crate) fn unit<const N: usize>(bytes: &[u8], offset: usize, index: usize) -> &[u8; N] {
    &bytes[offset..].as_chunks().0[index]
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics")]
#[inline(always)]
fn prefetch_x86(address: *const u8, once: bool) {
    use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _mm_prefetch};

    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        if once {
            _mm_prefetch::<_MM_HINT_NTA>(address.cast());
        } else {
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }
    }
}
