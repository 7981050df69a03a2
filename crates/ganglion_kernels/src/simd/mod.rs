//! Sixteen lanes, whatever the instruction set.
//!
//! Kernels are written once against [`Simd`]. Every operation gives bit-identical results in every
//! implementation, so the scalar one is an exact reference for the others.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod scalar;

use bytemuck::Pod;

/// The number of lanes in a vector.
pub(crate) const LANES: usize = 16;

/// How [`Simd::dot`] reads codes and keeps its sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dot {
    /// Unsigned codes, summed in 32 bits.
    Unsigned,
    /// Signed codes, summed in 32 bits.
    Signed,
    /// Codes below 128, summed in two halves of 16 bits that must be widened before they overflow.
    Narrow,
}

/// An instruction set. A value of this type proves that the CPU has it.
pub(crate) trait Simd: Copy {
    /// An `f32` in each lane.
    type Floats: Pod;
    /// An `i32`, or four bytes, in each lane.
    type Ints: Pod;

    /// How many tokens share a pass over the weights. The number of registers limits it.
    const TOKENS: usize;
    /// The same for float weights, which need no registers for integer sums.
    const FLOAT_TOKENS: usize = Self::TOKENS;
    /// Whether there are registers for two panels of floats in such a pass.
    const PAIRS: bool = false;
    /// The minimum number of tokens for which the batch path, which unpacks the weights first, is
    /// faster.
    const BATCH_FROM: usize;
    /// The shape of a batch's tiles.
    const BATCH_PANELS: usize = 1;
    const BATCH_TOKENS: usize = Self::TOKENS;
    /// How many queries share a pass over keys or values.
    const QUERIES: usize;
    /// How many queries fit in registers with a whole line. More queries take half a line per pass.
    const WHOLE_LINE_QUERIES: usize = Self::QUERIES;
    const DOT: Dot;
    /// The same for unpacked codes. [`Self::dot_two`] needs them signed.
    const STAGED_DOT: Dot = Self::DOT;
    /// Whether [`Self::dot_two`] is faster than [`Self::dot`].
    const PAIRS_TOKENS: bool = false;
    /// Whether [`Self::split_pairs`] exists, and 8-bit multiplies have four times the throughput of
    /// 16-bit ones.
    const SPLITS: bool = false;
    /// The longest table that [`Self::look_up_pairs`] reads faster than plain loads do.
    const LONGEST_TABLE: usize = 0;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn run<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats) -> [f32; LANES];
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if that is NaN. Instruction sets differ on a NaN in `a`, and on the sign of a zero.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Self::Ints;
    /// Loads each four lanes from a place of their own.
    #[inline(always)]
    fn load_quarters(self, [a, b, c, d]: [&[u8; 16]; 4]) -> Self::Ints {
        bytemuck::cast([*a, *b, *c, *d])
    }
    /// Gives vector `i` word `i` of each lane's piece.
    #[inline(always)]
    fn load_transposed(self, pieces: [&[u8; 16]; LANES]) -> [Self::Ints; 4] {
        let mut four = [self.splat_int(0); 4];
        for (i, vector) in four.iter_mut().enumerate() {
            *vector = self.load_quarters([pieces[i], pieces[i + 4], pieces[i + 8], pieces[i + 12]]);
        }
        self.transpose(four)
    }
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Ints;
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Ints;
    /// Gives each lane two signed bytes, widened to its halves.
    fn load_i8_pairs(self, bytes: &[u8; 2 * LANES]) -> Self::Ints;
    /// `a + b`, wrapping.
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// `a * b + c`, wrapping.
    fn mul_add_ints(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, mask: i32) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    fn convert(self, a: Self::Ints) -> Self::Floats;
    /// The nearest integers, with ties to even. Instruction sets differ on what does not fit.
    fn round(self, a: Self::Floats) -> Self::Ints;
    fn reinterpret(self, a: Self::Ints) -> Self::Floats;
    /// Transposes squares of four lanes: lane `4q + j` of vector `i` swaps with `4q + i` of `j`.
    fn transpose(self, four: [Self::Ints; 4]) -> [Self::Ints; 4];
    /// The low 16 bits of every lane, then the high 16 bits of every lane.
    fn unzip_halves(self, a: Self::Ints) -> Self::Ints;
    /// The first byte of every lane, then the second of every lane, and so on.
    fn unzip_bytes(self, a: Self::Ints) -> Self::Ints;

    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn look_up(self, table: [u8; 16], bytes: Self::Ints) -> Self::Ints;

    /// Replaces each half of each lane with that entry of `table`, which has a multiple of 256.
    fn look_up_pairs(self, _table: &[u16], _indices: Self::Ints) -> Self::Ints {
        unreachable!("an instruction set that sets `LONGEST_TABLE` supplies this")
    }

    /// Takes the `mask` bits from `a`, and the others from `b`.
    #[inline(always)]
    fn select(self, mask: u32, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        self.or(self.and(a, mask.cast_signed()), self.and(b, !mask.cast_signed()))
    }

    /// Moves the `width` bits at `from` in each byte to bit `to`, and clears the others.
    #[inline(always)]
    fn field(self, a: Self::Ints, from: usize, width: usize, to: usize) -> Self::Ints {
        let raised = self.shift_left(a, to.saturating_sub(from));
        self.and(self.shift_right(raised, from.saturating_sub(to)), mask(width, to))
    }

    /// Loads a byte for each lane, for [`Self::field`] and [`Self::or`] to work on. They may be
    /// anywhere in the vector until [`Self::spread`] is called.
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Ints {
        self.load_u8(bytes)
    }

    /// Gives each lane its own of the bytes from [`Self::load_bytes`].
    #[inline(always)]
    fn spread(self, bytes: Self::Ints) -> Self::Ints {
        bytes
    }

    /// Applies `each` to every byte, in a loop that the compiler vectorises.
    #[inline(always)]
    fn map_bytes(self, mut a: Self::Ints, each: impl Fn(u8) -> u8) -> Self::Ints {
        for byte in bytemuck::bytes_of_mut(&mut a) {
            *byte = each(*byte);
        }
        a
    }

    /// Takes `zero` from each byte, wrapping.
    #[inline(always)]
    fn subtract_bytes(self, a: Self::Ints, zero: u8) -> Self::Ints {
        self.map_bytes(a, |byte| byte.wrapping_sub(zero))
    }

    /// Adds to each lane of `sum` its four `codes` times the four signed bytes of `quads[quad]`.
    fn dot(self, sum: Self::Ints, codes: Self::Ints, quads: &[i32; 8], quad: usize) -> Self::Ints;

    /// Like [`Self::dot`], but each lane has four signed bytes of its own in `x`.
    fn dot_lanes(self, sum: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints;

    /// Adds to each lane of `sum` its two signed halves of `pairs`, times those of `pair`.
    fn dot_pairs(self, sum: Self::Ints, pairs: Self::Ints, pair: i32) -> Self::Ints;

    /// Cuts the halves of two vectors into signed bytes, high and low, for [`Self::dot_two`]. A lane
    /// has those of both vectors' low halves, and then those of their high halves.
    fn split_pairs(self, _pairs: [Self::Ints; 2]) -> [Self::Ints; 2] {
        unreachable!("an instruction set that splits supplies this")
    }

    /// Turns a sum made by [`Self::dot`] into an `i32` in each lane.
    #[inline(always)]
    fn widen(self, sum: Self::Ints) -> Self::Ints {
        sum
    }

    /// Puts the lanes of two vectors in the order that [`Self::dot_two`] works in.
    #[inline(always)]
    fn zip_tokens<V: Pod>(self, two: [V; 2]) -> [V; 2] {
        two
    }

    /// Undoes [`Self::zip_tokens`].
    #[inline(always)]
    fn unzip_tokens(self, two: [Self::Floats; 2]) -> [Self::Floats; 2] {
        two
    }

    /// Adds to two tokens' interleaved `sums` the interleaved, signed `codes` of an even `quad` and the next,
    /// times those quads of the tokens `x`.
    fn dot_two(
        self,
        _sums: [Self::Ints; 2],
        _codes: [Self::Ints; 2],
        _x: [&[i32; 8]; 2],
        _quad: usize,
    ) -> [Self::Ints; 2] {
        unreachable!("an instruction set that has signed stages supplies this")
    }

    /// An optimisation barrier that reduces register pressure: the compiler must finish computing
    /// `totals` here, and reload anything that it loaded earlier.
    #[inline(always)]
    fn register_barrier(self, _totals: &mut [Self::Floats]) {}

    /// Hints that `address` will soon be read. Any address is allowed.
    ///
    /// With `once`, the data is kept from evicting other data from the outer caches.
    #[inline(always)]
    fn prefetch(self, _address: *const u8, _once: bool) {}
}

/// Work that is generic over the instruction set.
pub(crate) trait Kernel {
    type Output;
    /// Whether it multiplies bytes. If not, instruction sets that differ only there share its code.
    #[cfg_attr(not(target_arch = "aarch64"), expect(dead_code, reason = "no others do"))]
    const DOTS: bool = false;

    /// Must be `#[inline(always)]`, like all that it calls, to be compiled with the caller's features.
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// `width` bits from bit `at` of each byte.
const fn mask(width: usize, at: usize) -> i32 {
    i32::from_ne_bytes([((1 << width) - 1) << at; 4])
}

/// The `index`th run of `N` bytes after `offset`.
#[inline(always)]
pub(crate) fn unit<const N: usize>(bytes: &[u8], offset: usize, index: usize) -> &[u8; N] {
    &bytes[offset..].as_chunks().0[index]
}

/// The byte shuffles that do [`Simd::unzip_halves`] and [`Simd::unzip_bytes`] for four lanes.
#[cfg(target_arch = "x86_64")]
const UNZIP_HALVES: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
#[cfg(target_arch = "x86_64")]
const UNZIP_BYTES: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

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
