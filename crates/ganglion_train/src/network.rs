//! A predictor as it is trained: on whitened inputs, with hidden units that are centred.

use crate::{
    Predictor, Shape,
    matrix::{Matrix, Threads},
    whitening::Whitening,
};

/// A hidden unit is `max(value, FLOOR)`, a shifted ReLU. Its value starts with unit variance, so the
/// unit starts nearly linear, like the discriminant that initializes it.
const FLOOR: f32 = -3.0;
/// The loss weight of a false negative relative to a false positive. High recall puts the threshold at a
/// low probability, and this weight focuses the network's capacity on scores near it.
const MISS_COST: f32 = 7.0;

/// A network's weights, or values of the same shape, such as gradients and Adam's moments.
pub struct Network {
    /// Rank × inputs.
    pub first: Matrix,
    pub first_bias: Vec<f32>,
    /// Neurons × rank.
    pub second: Matrix,
    pub second_bias: Vec<f32>,
}

/// A batch's activations and their gradients, one row per sample.
pub struct Activations {
    pub whitened: Matrix,
    hidden: Matrix,
    hidden_error: Matrix,
    /// The output scores, which are then overwritten with the loss's gradient with respect to them.
    error: Matrix,
}

impl Activations {
    pub fn new(shape: Shape, rank: usize) -> Self {
        let [whitened, hidden, hidden_error, error] =
            [shape.inputs, rank, rank, shape.neurons].map(|cols| Matrix::zeros(0, cols));
        Self { whitened, hidden, hidden_error, error }
    }
}

impl Network {
    pub fn zeros(Shape { inputs, neurons }: Shape, rank: usize) -> Self {
        Self {
            first: Matrix::zeros(rank, inputs),
            first_bias: vec![0.0; rank],
            second: Matrix::zeros(neurons, rank),
            second_bias: vec![0.0; neurons],
        }
    }

    pub fn parts(&mut self) -> [&mut [f32]; 4] {
        let Self { first, first_bias, second, second_bias } = self;
        [&mut first.values, first_bias, &mut second.values, second_bias]
    }

    /// Sets `gradient` to that of the weighted cross-entropy, summed over `signals.whitened`.
    pub fn backward(
        &self,
        signals: &mut Activations,
        fired: &Matrix,
        gradient: &mut Self,
        threads: Threads,
    ) {
        let Activations { whitened, hidden, hidden_error, error } = signals;
        threads.affine(whitened, &self.first, &self.first_bias, hidden);
        hidden.values.iter_mut().for_each(|value| *value = value.max(FLOOR));
        threads.affine(hidden, &self.second, &self.second_bias, error);

        for (value, fired) in error.values.iter_mut().zip(&fired.values) {
            *value = (logistic(*value) - fired) * (1.0 + (MISS_COST - 1.0) * fired);
        }
        threads.multiply(error.view(), self.second.view(), hidden_error);
        for (error, &value) in hidden_error.values.iter_mut().zip(&hidden.values) {
            *error = if value > FLOOR { *error } else { 0.0 };
        }

        threads.multiply(hidden_error.transposed(), whitened.view(), &mut gradient.first);
        threads.multiply(error.transposed(), hidden.view(), &mut gradient.second);
        gradient.first_bias.fill(0.0);
        gradient.second_bias.fill(0.0);
        hidden_error.add_columns_to(&mut gradient.first_bias);
        error.add_columns_to(&mut gradient.second_bias);
    }

    /// Converts to an equivalent predictor that takes raw inputs and uses a plain ReLU.
    pub fn into_predictor(self, whitening: &Whitening, threads: Threads) -> Predictor {
        let Self { first, mut first_bias, second, mut second_bias } = self;
        let first = whitening.fold_into(&first, &mut first_bias, threads);
        first_bias.iter_mut().for_each(|bias| *bias -= FLOOR);
        for (bias, row) in second_bias.iter_mut().zip(second.rows()) {
            *bias += FLOOR * row.iter().sum::<f32>();
        }
        Predictor { first, first_bias, second, second_bias }
    }
}

/// Approximates `1 / (1 + exp(-score))`, in operations that vectorise.
fn logistic(score: f32) -> f32 {
    let root = 1.0 + score.clamp(-20.0, 20.0) * (-1.0 / 256.0);
    1.0 / (1.0 + (0..8).fold(root, |power, _| power * power))
}
