//! Every provider's graphs, run by the CPU provider, against the definition of a block.

use ganglion_kernels::Format::{self, *};
use ganglion_model::{
    Activation,
    ClusterLayout::{Bundles, Panels},
};
use ganglion_npu::{Block, Error, Provider};

use crate::support::{ACTIVATIONS, Batch, Sample, distance, on_cpu};

/// Weights and activations in F16 are off by 0.02% each.
const HALVES: f32 = 0.002;
/// `MatMulNBits` rounds activations to 8 bits, twice. A second rounding of weights to 4 would be 10%.
const BYTES: f32 = 0.02;

fn check(sample: &Sample, activation: Activation, batch: &Batch) {
    for &provider in Provider::ALL {
        let Some(mut backend) = on_cpu(provider) else { return };
        let cluster = sample.clusters[0].0;
        let coded = [cluster.gate, cluster.up, cluster.down].map(|it| it.format.is_quantized());
        let limit =
            if provider != Provider::CoreMl && coded.contains(&true) { BYTES } else { HALVES };
        let [resident, streamed] = sample.errors(&mut *backend, activation, batch).unwrap();
        assert!(
            resident < limit && streamed < HALVES,
            "{provider}'s graphs are off by {resident} resident and {streamed} streamed, with \
             {activation:?} and {} rows of {cluster:?}",
            batch.rows,
        );
    }
}

#[test]
fn panels_of_every_format_give_the_definition() {
    for &format in Format::ALL {
        let sample = Sample::new(Panels, 256, &[(256, [format; 3]); 2]);
        check(&sample, Activation::Silu, &sample.batch(3));
    }
}

#[test]
fn bundles_of_every_format_give_the_definition() {
    for &format in Format::ALL.iter().filter(|format| format.suits_bundles()) {
        // Clusters end within a group of scales, and rows within a group of blocks.
        let sample = Sample::new(Bundles, 576, &[(40, [format; 3]), (51, [format; 3])]);
        check(&sample, Activation::Relu, &sample.batch(3));
    }
}

#[test]
fn formats_may_differ_between_matrices_and_clusters() {
    let parts = [(256, [Q4K, Q4_0, Q6K]), (32, [Q4_0, Q4_0, Q5_0]), (64, [F16, Q4_0, Q4_0])];
    let sample = Sample::new(Panels, 256, &parts);
    check(&sample, Activation::Silu, &sample.batch(3));
}

#[test]
fn sides_need_not_be_multiples_of_anything() {
    let sample = Sample::new(Panels, 37, &[(21, [F32; 3]), (50, [F16; 3])]);
    check(&sample, Activation::Silu, &sample.batch(3));
    let sample = Sample::new(Panels, 64, &[(21, [Q4_0, Q8_0, F16]), (32, [Q4_0; 3])]);
    check(&sample, Activation::Silu, &sample.batch(3));
}

#[test]
fn every_activation_is_the_engines() {
    let sample = Sample::new(Bundles, 64, &[(48, [F16; 3]); 2]);
    for activation in ACTIVATIONS {
        check(&sample, activation, &sample.batch(4));
    }
}

#[test]
fn a_gate_passes_at_the_threshold_and_not_just_below_it() {
    let mut sample = Sample::new(Bundles, 1, &[(1, [F32; 3])]);
    let (cluster, bytes) = &mut sample.clusters[0];
    for tensor in [cluster.gate, cluster.up, cluster.down] {
        bytes[tensor.offset as usize..][..4].copy_from_slice(&1f32.to_le_bytes());
    }
    let threshold = 1.0 / 64.0;
    let activation = Activation::FatRelu { threshold };
    let block = Block { activation, hidden: 1, clusters: &sample.borrowed() };
    // The second is the next F16 down.
    let inputs = vec![threshold, threshold * (1.0 - 1.0 / 2048.0), -100.0, 100.0];
    let batch = Batch { rows: 4, inputs, scales: vec![1.0; 4] };
    for &provider in Provider::ALL {
        let Some(mut backend) = on_cpu(provider) else { return };
        let outputs = batch.through(|job| backend.run_streamed(block, job)).unwrap();
        assert_eq!(outputs, [threshold * threshold, 0.0, 0.0, 10000.0], "{provider}");
    }
}

#[test]
fn a_job_of_any_length_is_padded_or_cut() {
    let sample = Sample::new(Panels, 64, &[(32, [Q4_0; 3]); 3]);
    for rows in [1, 2, 4, 5, 9, 11, 37, 38, 80] {
        check(&sample, Activation::Silu, &sample.batch(rows));
    }
}

/// An input of one 1 among zeros survives rounding to 8 bits, and so does one neuron's value, so the
/// outputs are the weights' own products.
#[test]
fn weights_with_one_scale_to_a_block_keep_their_values() {
    let Some(mut backend) = on_cpu(Provider::Cpu) else { return };
    let one_hot = |row: usize| (0..64).map(move |at| f32::from(at == row));
    let batch = Batch {
        rows: 64,
        inputs: (0..64).flat_map(one_hot).collect(),
        scales: (0..64).rev().flat_map(one_hot).collect(),
    };
    for format in [Q4_0, Q5_0, Q8_0, Iq4Nl] {
        let sample = Sample::new(Panels, 64, &[(32, [format; 3]); 2]);
        let [resident, _] = sample.errors(&mut *backend, Activation::Relu, &batch).unwrap();
        assert!(resident < 1e-5, "{format} is off by {resident}");
    }
}

#[test]
fn outputs_beyond_the_range_of_f16_are_still_found() {
    let sample = Sample::new(Panels, 64, &[(64, [F16; 3])]);
    let mut batch = sample.batch(2);
    batch.inputs.iter_mut().for_each(|input| *input *= 600.0);
    assert!(sample.expected(Activation::Silu, &batch).iter().any(|&output| output > 1e5));
    check(&sample, Activation::Silu, &batch);
}

#[test]
fn an_output_that_is_not_finite_is_an_error_and_the_next_job_is_right() {
    let sample = Sample::new(Panels, 64, &[(64, [Q4_0; 3])]);
    let activation = Activation::Silu;
    let block = Block { activation, hidden: 64, clusters: &sample.borrowed() };
    for &provider in Provider::ALL {
        let Some(mut backend) = on_cpu(provider) else { return };
        let graph = backend.load(block).unwrap();
        for bad in [1e30, f32::INFINITY, f32::NAN] {
            let mut batch = sample.batch(2);
            batch.inputs[70] = bad;
            let resident = batch.through(|job| backend.run(graph, job));
            assert_eq!(resident, Err(Error::NotFinite), "{provider}, {bad}");
            let streamed = batch.through(|job| backend.run_streamed(block, job));
            assert_eq!(streamed, Err(Error::NotFinite), "{provider}, {bad}");
        }
        let batch = sample.batch(2);
        let found = batch.through(|job| backend.run(graph, job)).unwrap();
        assert!(distance(&found, &sample.expected(activation, &batch)) < BYTES);
    }
}

#[test]
fn more_shapes_can_be_streamed_than_graphs_are_kept() {
    let parts: Vec<_> = (1..12).chain(1..3).map(|groups| (32 * groups, [F16; 3])).collect();
    let sample = Sample::new(Panels, 32, &parts);
    check(&sample, Activation::Silu, &sample.batch(2));
}
