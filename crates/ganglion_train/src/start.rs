//! The initial weights: a reduced-rank linear discriminant.
//!
//! Among whitened inputs, the mean of those that fire a neuron points along its gate row. The hidden
//! units take the directions that explain most of these means, which gradient descent would find slowly.

use fastrand::Rng;

use crate::{
    Result,
    matrix::{Matrix, Threads, add_scaled, dot, scale},
    network::Network,
    training::TrainingSet,
    whitening::Whitening,
};

/// Rounds of subspace iteration. Gradient descent corrects the remaining error.
const ROUNDS: usize = 6;
/// Additive smoothing: each neuron gets this many extra firing and non-firing samples at the mean input.
const PRIOR: f32 = 8.0;

pub fn discriminant(
    lessons: &mut TrainingSet,
    whitening: &Whitening,
    rank: usize,
    random: &mut Rng,
    threads: Threads,
) -> Result<Network> {
    let (shape, count) = (lessons.shape(), lessons.count() as f32);
    let mut fired = vec![0.0; shape.neurons];
    let mut correlations = Matrix::zeros(shape.neurons, shape.inputs);
    let mut whitened = Matrix::zeros(0, shape.inputs);
    lessons.in_order(|batch| {
        whitening.apply(&mut batch.inputs, &mut whitened, threads);
        batch.fired.add_columns_to(&mut fired);
        threads.multiply_add(batch.fired.transposed(), whitened.view(), &mut correlations);
    })?;
    let rates: Vec<_> = fired.iter().map(|fired| (fired + PRIOR) / (count + 2.0 * PRIOR)).collect();
    let deviation = |rate: f32| (rate * (1.0 - rate)).sqrt();
    for (row, &rate) in correlations.rows_mut().zip(&rates) {
        scale(row, 1.0 / (count * deviation(rate)));
    }

    let mut network = Network::zeros(shape, rank);
    let Network { first, second, second_bias, .. } = &mut network;
    first.rows_mut().for_each(|row| randomize(row, random));
    for _ in 0..ROUNDS {
        threads.multiply(correlations.view(), first.transposed(), second);
        threads.multiply(second.transposed(), correlations.view(), first);
        orthonormalise(first);
    }
    threads.multiply(correlations.view(), first.transposed(), second);
    for ((row, bias), &rate) in second.rows_mut().zip(second_bias).zip(&rates) {
        // The row becomes the difference between the means of the inputs that fire and that do not.
        scale(row, 1.0 / deviation(rate));
        *bias = (rate / (1.0 - rate)).ln() - (0.5 - rate) * dot(row, row);
    }
    // A unit whose row is zero would get no gradient, so give it a random direction.
    let spare = first.rows_mut().filter(|row| dot(row, row) == 0.0);
    spare.for_each(|row| randomize(row, random));
    Ok(network)
}

/// Makes `row` random, and of about unit length.
fn randomize(row: &mut [f32], random: &mut Rng) {
    let reach = (12.0 / row.len() as f32).sqrt();
    row.fill_with(|| (random.f32() - 0.5) * reach);
}

/// Gram–Schmidt. A row that adds no direction to those above it becomes zero.
fn orthonormalise(matrix: &mut Matrix) {
    for index in 0..matrix.height() {
        let (above, row) = matrix.up_to(index);
        let whole = dot(row, row);
        above.for_each(|other| add_scaled(row, -dot(row, other), other));
        let left = dot(row, row);
        scale(row, if left > 1e-9 * whole { left.sqrt().recip() } else { 0.0 });
    }
}
