//! Element-wise kernels: norms, rotary embeddings and sums.

use crate::{Kernels, math::reduce, simd::LANES};

/// Exact sums count in units of 2⁻²⁶.
pub(crate) const UNIT: f64 = 1.0 / (1 << 26) as f64;
/// Adding this rounds a term to whole units, and leaves their number in the low bits.
const UNIT_ROUNDER: f64 = (3_u64 << 51) as f64 * UNIT;
/// The smallest magnitude that [`UNIT_ROUNDER`] cannot round.
pub(crate) const TERM_LIMIT: f32 = (1 << 25) as f32;

/// The whole number of units nearest to a `term` within [`TERM_LIMIT`].
#[inline(always)]
pub(crate) fn units(term: f32) -> i64 {
    (f64::from(term) + UNIT_ROUNDER).to_bits().wrapping_sub(UNIT_ROUNDER.to_bits()).cast_signed()
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum += a * b;
        }
    }
    reduce(sums, |a, b| a + b) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The factor that scales `values` to a root mean square of one.
#[inline(always)]
fn rms_scale(values: &[f32], epsilon: f32) -> f32 {
    (dot(values, values) / values.len() as f32 + epsilon).sqrt().recip()
}

impl Kernels {
    /// The dot product of two slices of equal length.
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        self.vectorized(
            #[inline(always)]
            || dot(a, b),
        )
    }

    /// The sum of `relu(dot(query, key))` over `queries`, each of which is as long as `key`.
    pub fn rectified_dots(self, queries: &[f32], key: &[f32]) -> f32 {
        self.vectorized(
            #[inline(always)]
            || {
                let mut sum = 0.0;
                for query in queries.chunks_exact(key.len()) {
                    sum += dot(query, key).max(0.0);
                }
                sum
            },
        )
    }

    /// RMS normalisation: scales `values` to a root mean square of one, then multiplies by
    /// `weights`.
    pub fn rms_norm(self, values: &[f32], weights: &[f32], epsilon: f32, out: &mut [f32]) {
        self.vectorized(
            #[inline(always)]
            || {
                let scale = rms_scale(values, epsilon);
                for ((out, value), weight) in out.iter_mut().zip(values).zip(weights) {
                    *out = value * scale * weight;
                }
            },
        );
    }

    /// Applies [`Self::rms_norm`] in place to each chunk of `len` values. `weights` may be empty.
    pub fn rms_norm_each(self, values: &mut [f32], len: usize, weights: &[f32], epsilon: f32) {
        self.vectorized(
            #[inline(always)]
            || {
                for values in values.chunks_exact_mut(len) {
                    let scale = rms_scale(values, epsilon);
                    for value in &mut *values {
                        *value *= scale;
                    }
                    for (value, weight) in values.iter_mut().zip(weights) {
                        *value *= weight;
                    }
                }
            },
        );
    }

    /// Adds `scale` times `terms` to `sums`.
    pub fn add_scaled(self, sums: &mut [f32], terms: &[f32], scale: f32) {
        self.vectorized(
            #[inline(always)]
            || {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += term * scale;
                }
            },
        );
    }

    /// Applies RoPE to the first `rotation.len()` values of each head, pairing the first half of
    /// those with the second half. `rotation` holds the cosine of each pair's angle, then the
    /// sines.
    pub fn rotate(self, heads: &mut [f32], head_dim: usize, rotation: &[f32]) {
        let (cosines, sines) = rotation.split_at(rotation.len() / 2);
        self.vectorized(
            #[inline(always)]
            || {
                for head in heads.chunks_exact_mut(head_dim) {
                    let (first, second) = head.split_at_mut(cosines.len());
                    for (((x, y), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines)
                    {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                }
            },
        );
    }

    /// Adds `scale` times `terms` to fixed-point `sums`, so the total does not depend on the order
    /// of the calls. Returns false, leaving the sums invalid, if a term is NaN or reaches ±2²⁵.
    #[must_use]
    pub fn add_exact(self, sums: &mut [i64], terms: &[f32], scale: f32) -> bool {
        self.add_exact_rows(sums, terms, &[scale])
    }

    /// Like [`add_exact`](Self::add_exact), where `terms` has one row for each of the `scales`.
    #[must_use]
    pub fn add_exact_rows(self, sums: &mut [i64], terms: &[f32], scales: &[f32]) -> bool {
        let cols = terms.len() / scales.len().max(1);
        self.vectorized(
            #[inline(always)]
            || {
                let mut largest = 0;
                for (row, scale) in scales.iter().enumerate() {
                    for (sum, term) in
                        sums[row * cols..].iter_mut().zip(&terms[row * cols..][..cols])
                    {
                        let term = term * scale;
                        largest = largest.max(term.abs().to_bits());
                        *sum = sum.wrapping_add(units(term));
                    }
                }
                largest < TERM_LIMIT.to_bits()
            },
        )
    }

    /// Adds `scale` times the fixed-point `sums` from [`Self::add_exact`] to `out`, and clears the
    /// sums.
    pub fn drain_exact(self, sums: &mut [i64], scale: f32, out: &mut [f32]) {
        self.vectorized(
            #[inline(always)]
            || {
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out += std::mem::take(sum) as f32 * (scale * UNIT as f32);
                }
            },
        );
    }
}
