//! A predictor as the engine runs it: on raw inputs, with a plain ReLU and a threshold of zero.

use std::ops::Range;

use crate::{
    Result, Samples, Scores,
    matrix::{Matrix, Threads},
};

/// A neuron is predicted to fire when `second · relu(first · x + first_bias) + second_bias` is above 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Predictor {
    pub(crate) first: Matrix,
    pub(crate) first_bias: Vec<f32>,
    pub(crate) second: Matrix,
    pub(crate) second_bias: Vec<f32>,
}

impl Predictor {
    /// Returns the weights: `first` (rank × inputs), `first_bias`, `second` (neurons × rank) and
    /// `second_bias`, row-major.
    pub fn into_parts(self) -> [Vec<f32>; 4] {
        [self.first.values, self.first_bias, self.second.values, self.second_bias]
    }

    /// Runs the predictor on `samples`, and returns the histogram of its scores.
    ///
    /// # Panics
    ///
    /// If the samples' shape differs from the shape that it was trained on.
    pub fn scores(&self, samples: &mut Samples, threads: usize) -> Result<Scores> {
        self.scores_of(samples.runs(), samples, Threads(threads))
    }

    pub(crate) fn scores_of(
        &self,
        runs: Range<usize>,
        samples: &mut Samples,
        threads: Threads,
    ) -> Result<Scores> {
        let mut hidden = Matrix::zeros(0, self.first.height());
        let mut outputs = Matrix::zeros(0, samples.shape().neurons);
        let mut scores = Scores::new();
        samples.for_each_batch(runs, |batch| {
            threads.affine(&batch.inputs, &self.first, &self.first_bias, &mut hidden);
            hidden.values.iter_mut().for_each(|value| *value = value.max(0.0));
            threads.affine(&hidden, &self.second, &self.second_bias, &mut outputs);
            for (&score, &fired) in outputs.values.iter().zip(&batch.fired.values) {
                scores.add(score, fired > 0.0);
            }
            Ok(())
        })?;
        Ok(scores)
    }
}
