//! Scalar functions written so that loops over them vectorise, and give the same bits everywhere.

use crate::simd::{LANES, Simd};

/// Adding this rounds a small float to the nearest integer, and leaves it in the low bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

/// e to the `x`, within 2 units in the last place. Exactly 1 at zero, and exactly 0 below -60,
/// which keeps subnormal numbers, slow on some CPUs, out of what follows.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = bounded - power * LN_2[0] - power * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + term;
    }
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * scale }
}

/// Two to the `x`, for `x` up to zero, within 4 millionths. Exactly 1 at zero, and exactly 0 from -36
/// down, which keeps even its square from being subnormal.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const LEAST: i32 = -36;
    let x = simd.max(simd.splat(LEAST as f32), x);
    // The low bits of this are the exponent field of the nearest power.
    let rounded = simd.add(x, simd.splat(ROUNDER + 127.0));
    let rest = simd.sub(x, simd.sub(rounded, simd.splat(ROUNDER + 127.0)));
    let mut series = simd.splat(0.009_666_368);
    for term in [0.055_921_976, 0.240_223_5, 0.693_121, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(term));
    }
    let power = simd.reinterpret(simd.shift_left(bytemuck::cast(rounded), 23));
    simd.mul_add(series, power, simd.splat(-f32::from_bits((127 + LEAST).cast_unsigned() << 23)))
}

/// The largest magnitude among `values`. Compared as integers, they vectorise and a NaN wins.
#[inline(always)]
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// Combines the lanes pairwise, in a fixed order.
#[inline(always)]
pub(crate) fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            lanes[i] = combine(lanes[i], lanes[i + width]);
        }
    }
    lanes[0]
}

/// The larger of two numbers, in one instruction: `b` if either is NaN.
#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::{exp, exp2};
    use crate::simd::scalar::Scalar;

    #[test]
    fn exp2_agrees_with_the_standard_library_and_is_exact_where_masking_relies_on_it() {
        let exp2 = |x| exp2(Scalar, [x; 16])[0];
        for step in -4000..0 {
            let x = step as f32 / 100.0;
            let exact = f64::from(x).exp2();
            assert!((f64::from(exp2(x)) - exact).abs() < 4e-6 * exact + 2e-11, "at {x}");
        }
        assert_eq!([exp2(0.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0]);
        assert!(exp2(f32::NAN).is_nan());
    }

    #[test]
    fn exp_agrees_with_the_standard_library() {
        for step in -6000..8800 {
            let x = step as f32 / 100.0;
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 2.4e-7, "at {x}");
        }
    }

    #[test]
    fn exp_is_exact_where_masking_relies_on_it() {
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY)], [1.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
