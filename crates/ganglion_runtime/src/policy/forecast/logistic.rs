//! Online logistic regression.

use std::array::from_fn;

/// The weight of the initial coefficients, in observations.
const PRIOR: f32 = 30.0;

const FEATURES: usize = 8;
pub(super) type Features = [f32; FEATURES];

/// A logistic model, fitted by an online form of Newton's method, which needs no learning rate.
pub(super) struct Logistic {
    coefficients: Features,
    curvature: [Features; FEATURES],
}

impl Logistic {
    pub fn new(guess: Features) -> Self {
        Self { coefficients: guess, curvature: Default::default() }
    }

    pub fn logit(&self, features: &Features) -> f32 {
        let halves: [f32; 4] = from_fn(|i| {
            self.coefficients[i] * features[i] + self.coefficients[i + 4] * features[i + 4]
        });
        (halves[0] + halves[2]) + (halves[1] + halves[3])
    }

    /// Takes one Newton step on `samples`. `kept` is the forgetting factor for earlier observations.
    pub fn fit(&mut self, samples: impl Iterator<Item = (Features, f32)>, kept: f32) {
        let mut slope = [0.0; FEATURES];
        let mut matrix = self.curvature.map(|row| row.map(|value| value * kept));
        for (features, outcome) in samples {
            let chance = sigmoid(self.logit(&features));
            let error = outcome - chance;
            add(&mut slope, error, &features);
            // A confident mistake has almost no curvature, and would make the step overshoot.
            let bend = (chance * (1.0 - chance)).max(error * error);
            for (row, feature) in matrix.iter_mut().zip(features) {
                add(row, bend * feature, &features);
            }
        }
        self.curvature = matrix;
        // Gauss-Jordan. The added diagonal outweighs rounding, so no pivot is near zero.
        (0..FEATURES).for_each(|i| matrix[i][i] += PRIOR + 1e-4 * matrix[i][i]);
        for i in 0..FEATURES {
            let pivot = matrix[i];
            for j in (0..FEATURES).filter(|&j| j != i) {
                let factor = -matrix[j][i] / pivot[i];
                add(&mut matrix[j], factor, &pivot);
                slope[j] += factor * slope[i];
            }
        }
        add(&mut self.coefficients, 1.0, &from_fn(|i| slope[i] / matrix[i][i]));
    }
}

fn add(sum: &mut Features, factor: f32, terms: &Features) {
    *sum = from_fn(|i| sum[i] + factor * terms[i]);
}

/// Approximates `ln(share / even)`, levelling off for shares near zero. It uses the float's bit pattern as a
/// piecewise-linear logarithm, which is the same on every machine.
pub(super) fn lift(share: f32, even: f32) -> f32 {
    ((share + 0.2 * even).to_bits() as i32 - even.to_bits() as i32) as f32 / BITS_PER_NAT
}

/// Roughly the logistic function, by the inverse of the logarithm in [`lift`]. Never zero.
pub(super) fn sigmoid(logit: f32) -> f32 {
    let bits = 1f32.to_bits() as i32 - (logit.clamp(-16.0, 16.0) * BITS_PER_NAT) as i32;
    1.0 / (1.0 + f32::from_bits(bits as u32))
}

/// How far a float's bits move when it is multiplied by e.
const BITS_PER_NAT: f32 = (1 << 23) as f32 * std::f32::consts::LOG2_E;
