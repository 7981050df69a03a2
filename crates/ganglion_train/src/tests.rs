//! Training on seeded layers, whose neurons a predictor of a known rank can tell exactly.

use std::{cell::Cell, env::temp_dir};

use fastrand::Rng;

use crate::{matrix::dot, *};

/// Neither is a multiple of a word.
const SHAPE: Shape = Shape { inputs: 22, neurons: 100 };
const RANK: usize = 4;

fn normal(random: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (0..12).map(|_| random.f32()).sum::<f32>() - 6.0).collect()
}

fn mask(neurons: impl Iterator<Item = bool>) -> Vec<u64> {
    let mut mask = vec![0; SHAPE.neurons.div_ceil(64)];
    neurons.enumerate().for_each(|(at, set)| mask[at / 64] |= u64::from(set) << (at % 64));
    mask
}

/// Samples whose gates see only [`RANK`] directions, which an offset and a shared noise ten times
/// their size hide.
fn layer(seed: u64, count: usize) -> Vec<(Vec<f32>, Vec<u64>)> {
    let gates = normal(&mut Rng::with_seed(0), SHAPE.neurons * RANK);
    let mut random = Rng::with_seed(seed);
    let sample = |_| {
        let mut input = normal(&mut random, SHAPE.inputs);
        let fired = mask(gates.chunks(RANK).map(|gate| dot(gate, &input[..RANK]) > 2.5));
        let noise = 10.0 * input[SHAPE.inputs - 1];
        input.iter_mut().for_each(|value| *value += 5.0 + noise);
        (input, fired)
    };
    (0..count).map(sample).collect()
}

fn stored(layer: &[(Vec<f32>, Vec<u64>)]) -> Samples {
    let mut samples = Samples::new_in(&temp_dir(), SHAPE).unwrap();
    layer.iter().for_each(|(input, fired)| samples.push(input, fired).unwrap());
    samples
}

/// Applies the formula that the engine does.
fn judge(predictor: Predictor, layer: &[(Vec<f32>, Vec<u64>)]) -> Quality {
    let [first, first_bias, second, second_bias] = predictor.into_parts();
    let affine = |weights: &[f32], bias: &[f32], x: &[f32]| -> Vec<f32> {
        weights.chunks(x.len()).zip(bias).map(|(row, bias)| dot(row, x) + bias).collect()
    };
    let mut tally = Tally::default();
    for (input, fired) in layer {
        let hidden: Vec<_> =
            affine(&first, &first_bias, input).iter().map(|x| x.max(0.0)).collect();
        let predicted = mask(affine(&second, &second_bias, &hidden).iter().map(|&x| x > 0.0));
        tally.add(SHAPE.neurons, &predicted, fired);
    }
    tally.quality()
}

#[test]
fn a_layer_of_low_rank_is_learnt_to_the_recall_asked_for() {
    let (mut samples, held_out) = (stored(&layer(1, 8000)), layer(2, 2001));
    for (recall, most_excess) in [(0.8, 0.82), (0.99, 1.15)] {
        let predictor = train(&mut samples, &Options { recall, ..Options::new(RANK) }, || true);
        let predictor = predictor.unwrap();
        let reported = predictor.scores(&mut stored(&held_out), 1).unwrap().at_threshold();
        let found = judge(predictor, &held_out);
        assert!((found.recall - recall).abs() < 0.1 * (1.0 - recall) + 0.003, "{found:?}");
        assert!(found.density < most_excess * found.true_density, "{found:?}");
        assert_eq!(reported.true_density, found.true_density);
        assert!((reported.recall - found.recall).abs() < 1e-3, "{reported:?} {found:?}");
    }
}

#[test]
fn the_start_beats_guessing_and_descent_beats_the_start() {
    let (mut samples, mut held_out) = (stored(&layer(1, 8000)), stored(&layer(2, 2000)));
    let [start, trained] = [0, 6].map(|epochs| {
        let predictor = train(&mut samples, &Options { epochs, ..Options::new(RANK) }, || true);
        let quality = predictor.unwrap().scores(&mut held_out, 1).unwrap().at_recall(0.99);
        quality.density / quality.true_density
    });
    // About a tenth of the neurons fire, so guessing would need ten times the true density.
    assert!(trained < start && start < 3.0, "{start} {trained}");
}

#[test]
fn the_seed_alone_decides_the_weights() {
    let mut samples = stored(&layer(1, MIN_SAMPLES));
    // At this rank threads share the products, and most hidden units are spare.
    let [one, shared, other] = [(0, 1), (0, 3), (1, 1)].map(|(seed, threads)| {
        let options = Options { rank: 2000, epochs: 1, seed, threads, recall: 0.95 };
        train(&mut samples, &options, || true).unwrap()
    });
    assert!(one == shared && one != other);
}

#[test]
fn a_layer_that_never_varies_is_predicted_exactly() {
    for step in [1, 3, usize::MAX] {
        let fired = mask((0..SHAPE.neurons).map(|neuron| (neuron + 1) % step == 0));
        let layer = vec![(vec![0.5; SHAPE.inputs], fired); MIN_SAMPLES];
        let found =
            judge(train(&mut stored(&layer), &Options::new(RANK), || true).unwrap(), &layer);
        assert_eq!((found.recall, found.density), (1.0, found.true_density));
    }
}

#[test]
fn masks_come_back_as_they_were_pushed() {
    let layer = layer(1, 40);
    let mut samples = stored(&layer);
    for index in [0, 1, 39, 17, 15, 16, 32] {
        assert_eq!(samples.fired(index).unwrap(), layer[index].1);
    }
}

#[test]
fn bad_samples_and_too_few_are_refused() {
    let mut samples = stored(&layer(1, MIN_SAMPLES - 1));
    for value in [f32::NAN, -1e6] {
        assert!(matches!(samples.push(&[value; SHAPE.inputs], &[0; 2]), Err(Error::OutOfRange)));
    }
    let refused = train(&mut samples, &Options::new(RANK), || true);
    assert!(matches!(refused, Err(Error::TooFewSamples(1023))));
}

#[test]
fn training_stops_at_the_batch_that_it_is_told_to() {
    let asked = Cell::new(0);
    let keep_going = || asked.replace(asked.get() + 1) < 20;
    let stopped = train(&mut stored(&layer(1, MIN_SAMPLES)), &Options::new(RANK), keep_going);
    assert!(matches!(stopped, Err(Error::Cancelled)));
    assert_eq!(asked.get(), 21);
}
