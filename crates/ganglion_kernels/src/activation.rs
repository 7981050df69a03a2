//! Activation functions and gates.

use crate::{Kernels, math::exp};

/// The argument of the sigmoid in GELU's tanh approximation:
/// `gelu(x) = x * sigmoid(gelu_exponent(x))`.
#[inline(always)]
pub fn gelu_exponent(x: f32) -> f32 {
    const TWICE_ROOT_OF_2_OVER_PI: f32 =
        std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    TWICE_ROOT_OF_2_OVER_PI * (x + 0.044_715 * x * x * x)
}

/// `value * sigmoid(gate)`.
#[inline(always)]
pub(crate) fn gated(value: f32, gate: f32) -> f32 {
    value / (1.0 + exp(-gate))
}

/// ReLU that propagates NaN, which `f32::max` would hide.
#[inline(always)]
fn relu(value: f32) -> f32 {
    if value < 0.0 { 0.0 } else { value }
}

/// `ln(1 + exp(x))`.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}

impl Kernels {
    /// Replaces each of `gates` by `silu(gate) * up`.
    pub fn swiglu(self, gates: &mut [f32], ups: &[f32]) {
        self.combine(
            gates,
            ups,
            #[inline(always)]
            |gate, up| gated(gate, gate) * up,
        );
    }

    /// Replaces each of `gates` by `gelu(gate) * up`, using GELU's tanh approximation.
    pub fn geglu(self, gates: &mut [f32], ups: &[f32]) {
        self.combine(
            gates,
            ups,
            #[inline(always)]
            |gate, up| gated(gate, gelu_exponent(gate)) * up,
        );
    }

    /// Replaces each of `gates` by `gate * sigmoid(slope * gate) * (up + 1)`, after clamping `gate`
    /// to at most `limit` and `up` to ±`limit`.
    pub fn clamped_swiglu(self, gates: &mut [f32], ups: &[f32], slope: f32, limit: f32) {
        self.combine(
            gates,
            ups,
            #[inline(always)]
            |gate, up| {
                let gate = if gate > limit { limit } else { gate };
                let up = if up.abs() > limit { limit.copysign(up) } else { up };
                gated(gate, slope * gate) * (up + 1.0)
            },
        );
    }

    /// Replaces each of `gates` by `relu(gate) * up`.
    pub fn reglu(self, gates: &mut [f32], ups: &[f32]) {
        self.combine(
            gates,
            ups,
            #[inline(always)]
            |gate, up| relu(gate) * up,
        );
    }

    /// Sets each of `values` to the square of `relu(up)`.
    pub fn squared_relu(self, values: &mut [f32], ups: &[f32]) {
        self.combine(
            values,
            ups,
            #[inline(always)]
            |_, up| relu(up) * relu(up),
        );
    }

    /// Replaces each of `values` by `silu(value * scale)`.
    pub fn silu(self, values: &mut [f32], scale: f32) {
        self.vectorized(
            #[inline(always)]
            || {
                for value in values {
                    *value = gated(*value * scale, *value * scale);
                }
            },
        );
    }

    /// Multiplies each of `values` by the sigmoid of its gate.
    pub fn gate(self, values: &mut [f32], gates: &[f32]) {
        self.combine(values, gates, gated);
    }

    /// Multiplies each of `values` by its factor.
    pub fn scale_each(self, values: &mut [f32], factors: &[f32]) {
        self.combine(values, factors, std::ops::Mul::mul);
    }

    /// Replaces each of `values` by `cap * tanh(value / cap)`.
    pub fn soft_cap(self, values: &mut [f32], cap: f32) {
        self.vectorized(
            #[inline(always)]
            || {
                for value in values {
                    *value = gated(2.0 * cap, *value * (2.0 / cap)) - cap;
                }
            },
        );
    }

    #[inline(always)]
    fn combine(self, values: &mut [f32], others: &[f32], each: impl Fn(f32, f32) -> f32) {
        self.vectorized(
            #[inline(always)]
            || {
                for (value, &other) in values.iter_mut().zip(others) {
                    *value = each(*value, other);
                }
            },
        );
    }
}
