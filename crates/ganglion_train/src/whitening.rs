//! A change of basis in which the inputs have zero mean, no correlation and unit variance.
//!
//! A few directions hold most of a layer's variance, and gradient descent would hardly see the rest.

use crate::{
    Result,
    matrix::{Matrix, Threads, add_scaled, dot, scale},
    training::TrainingSet,
};

/// The share of the mean variance that is added to every direction's. It stops a predictor from relying
/// on directions so faint that rounding its input to 8 bits would erase them.
const RIDGE: f32 = 1e-3;

/// `x` becomes `transform · (x - mean)`.
pub struct Whitening {
    mean: Vec<f32>,
    transform: Matrix,
}

impl Whitening {
    pub fn fit(lessons: &mut TrainingSet, threads: Threads) -> Result<Self> {
        let (width, share) = (lessons.shape().inputs, 1.0 / lessons.count() as f32);
        let mut mean = vec![0.0; width];
        lessons.in_order(|batch| batch.inputs.add_columns_to(&mut mean))?;
        scale(&mut mean, share);

        let mut covariance = Matrix::zeros(width, width);
        lessons.in_order(|batch| {
            batch.inputs.rows_mut().for_each(|row| add_scaled(row, -1.0, &mean));
            threads.multiply_add(batch.inputs.transposed(), batch.inputs.view(), &mut covariance);
        })?;
        scale(&mut covariance.values, share);
        Ok(Self { mean, transform: invert_lower(cholesky(covariance)) })
    }

    /// Whitens `inputs` into `out`, and leaves them centred.
    pub fn apply(&self, inputs: &mut Matrix, out: &mut Matrix, threads: Threads) {
        inputs.rows_mut().for_each(|row| add_scaled(row, -1.0, &self.mean));
        threads.multiply(inputs.view(), self.transform.transposed(), out);
    }

    /// Weights that do to raw inputs what `weights` do to whitened ones, with `bias` to match.
    pub fn fold_into(&self, weights: &Matrix, bias: &mut [f32], threads: Threads) -> Matrix {
        let mut folded = Matrix::zeros(0, weights.width());
        threads.multiply(weights.view(), self.transform.view(), &mut folded);
        bias.iter_mut().zip(folded.rows()).for_each(|(bias, row)| *bias -= dot(row, &self.mean));
        folded
    }
}

/// The lower triangle `L` for which `L · Lᵀ` is the covariance with its ridge.
fn cholesky(mut matrix: Matrix) -> Matrix {
    let width = matrix.width();
    let variance = matrix.values.iter().step_by(width + 1).sum::<f32>() / width as f32;
    // Inputs that never vary have no scale of their own.
    let ridge = (RIDGE * variance).max(1e-8);
    for index in 0..width {
        let (above, row) = matrix.up_to(index);
        for (col, other) in above.enumerate() {
            row[col] = (row[col] - dot(&row[..col], &other[..col])) / other[col];
        }
        row[index] = ((row[index] - dot(&row[..index], &row[..index])).max(0.0) + ridge).sqrt();
        row[index + 1..].fill(0.0);
    }
    matrix
}

fn invert_lower(mut matrix: Matrix) -> Matrix {
    let mut inverse = vec![0.0; matrix.width()];
    for index in 0..matrix.width() {
        let (inverted, row) = matrix.up_to(index);
        inverse.fill(0.0);
        inverse[index] = 1.0 / row[index];
        for (col, other) in inverted.enumerate() {
            add_scaled(&mut inverse, -row[col] / row[index], &other[..=col]);
        }
        row.copy_from_slice(&inverse);
    }
    matrix
}
