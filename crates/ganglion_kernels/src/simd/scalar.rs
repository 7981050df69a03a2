//! Plain Rust: the reference for the other instruction sets, and the fallback.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Dot, Kernel, LANES, Simd, unit};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

impl Simd for Scalar {
    type Floats = [f32; LANES];
    type Ints = [i32; LANES];

    const TOKENS: usize = 1;
    const BATCH_FROM: usize = 2;
    const QUERIES: usize = 1;
    const DOT: Dot = Dot::Unsigned;

    #[inline(never)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        from_fn(|i| f16::from_le_bytes(*unit(bytes, 0, i)).to_f32())
    }

    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        from_fn(|i| bf16::from_le_bytes(*unit(bytes, 0, i)).to_f32())
    }

    fn store(self, values: Self::Floats) -> [f32; LANES] {
        values
    }

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] - b[i])
    }

    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| crate::math::max(a[i], b[i]))
    }

    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] * b[i])
    }

    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    fn load_ints(self, bytes: &[u8; 4 * LANES]) -> Self::Ints {
        from_fn(|i| i32::from_le_bytes(*unit(bytes, 0, i)))
    }

    // This and the two that unzip are long, and `interleave` uses them in many places.
    #[inline(never)]
    fn load_transposed(self, pieces: [&[u8; 16]; LANES]) -> [Self::Ints; 4] {
        from_fn(|i| from_fn(|lane| i32::from_le_bytes(*unit(pieces[lane], 0, i))))
    }

    fn load_u8(self, bytes: &[u8; LANES]) -> Self::Ints {
        bytes.map(i32::from)
    }

    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Ints {
        bytes.map(|byte| i32::from(byte.cast_signed()))
    }

    fn load_i8_pairs(self, bytes: &[u8; 2 * LANES]) -> Self::Ints {
        bytemuck::cast(bytes.map(|byte| i16::from(byte.cast_signed())))
    }

    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    fn mul_add_ints(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        from_fn(|i| a[i].wrapping_mul(b[i]).wrapping_add(c[i]))
    }

    fn and(self, a: Self::Ints, mask: i32) -> Self::Ints {
        a.map(|lane| lane & mask)
    }

    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        from_fn(|i| a[i] | b[i])
    }

    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints {
        a.map(|lane| lane << bits)
    }

    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints {
        a.map(|lane| (lane.cast_unsigned() >> bits).cast_signed())
    }

    fn convert(self, a: Self::Ints) -> Self::Floats {
        a.map(|lane| lane as f32)
    }

    fn round(self, a: Self::Floats) -> Self::Ints {
        a.map(|lane| lane.round_ties_even() as i32)
    }

    fn reinterpret(self, a: Self::Ints) -> Self::Floats {
        a.map(|lane| f32::from_bits(lane.cast_unsigned()))
    }

    fn transpose(self, four: [Self::Ints; 4]) -> [Self::Ints; 4] {
        from_fn(|i| from_fn(|lane| four[lane % 4][lane / 4 * 4 + i]))
    }

    #[inline(never)]
    fn unzip_halves(self, a: Self::Ints) -> Self::Ints {
        bytemuck::cast([0, 16].map(|shift| a.map(|lane| (lane >> shift) as u16)))
    }

    #[inline(never)]
    fn unzip_bytes(self, a: Self::Ints) -> Self::Ints {
        bytemuck::cast([0, 8, 16, 24].map(|shift| a.map(|lane| (lane >> shift) as u8)))
    }

    fn look_up(self, table: [u8; 16], mut bytes: Self::Ints) -> Self::Ints {
        for byte in bytemuck::bytes_of_mut(&mut bytes) {
            *byte = table[usize::from(*byte & 15)];
        }
        bytes
    }

    fn dot(self, sum: Self::Ints, codes: Self::Ints, quads: &[i32; 8], quad: usize) -> Self::Ints {
        let inputs = quads[quad].to_le_bytes().map(|byte| i32::from(byte.cast_signed()));
        from_fn(|i| sum[i] + (0..4).map(|j| (codes[i] >> (8 * j) & 0xff) * inputs[j]).sum::<i32>())
    }

    fn dot_pairs(self, sum: Self::Ints, pairs: Self::Ints, pair: i32) -> Self::Ints {
        let low = |pair: i32| i32::from(pair as i16);
        from_fn(|i| sum[i] + low(pairs[i]) * low(pair) + (pairs[i] >> 16) * (pair >> 16))
    }

    fn dot_lanes(self, sum: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints {
        from_fn(|i| {
            let product = |j| (codes[i] >> (8 * j) & 0xff) * i32::from((x[i] >> (8 * j)) as i8);
            sum[i] + (0..4).map(product).sum::<i32>()
        })
    }
}
