//! The Adam optimizer: gradient descent in which each weight's step is scaled by the size of its recent
//! gradients.

use crate::{Shape, network::Network};

const MOMENTUM: f32 = 0.9;
const SQUARES_MOMENTUM: f32 = 0.99;
/// Gradients are sums over a batch, to which one mistaken sample adds about 1.
const EPSILON: f32 = 1e-4;
/// The learning rate of each of the network's four parts, as the maximum distance that a step moves a row.
const RATES: [f32; 4] = [0.1, 0.01, 0.3, 0.03];

pub struct Adam {
    pub gradient: Network,
    means: Network,
    squares: Network,
    steps: i32,
}

impl Adam {
    pub fn new(shape: Shape, rank: usize) -> Self {
        let [gradient, means, squares] = std::array::from_fn(|_| Network::zeros(shape, rank));
        Self { gradient, means, squares, steps: 0 }
    }

    /// Moves `network` against the gradient, at `pace` times the full learning rates.
    pub fn step(&mut self, network: &mut Network, pace: f32) {
        self.steps = self.steps.saturating_add(1);
        let unbias =
            (1.0 - SQUARES_MOMENTUM.powi(self.steps)).sqrt() / (1.0 - MOMENTUM.powi(self.steps));
        let widths = [network.first.width(), 1, network.second.width(), 1];
        for (part, (rate, width)) in RATES.into_iter().zip(widths).enumerate() {
            let rate = pace * unbias * rate / (width as f32).sqrt();
            let [weights, gradient, means, squares] =
                [&mut *network, &mut self.gradient, &mut self.means, &mut self.squares]
                    .map(|network| std::mem::take(&mut network.parts()[part]));
            let moments = means.iter_mut().zip(squares);
            for ((weight, &mut slope), (mean, square)) in
                weights.iter_mut().zip(gradient).zip(moments)
            {
                *mean += (1.0 - MOMENTUM) * (slope - *mean);
                *square += (1.0 - SQUARES_MOMENTUM) * (slope * slope - *square);
                *weight -= rate * *mean / (square.sqrt() + EPSILON);
            }
        }
    }
}
