//! QNN's graphs, compiled for Hexagon and run on the simulator in its x86 wheel, with no fallback.

use ganglion_kernels::Format::{self, *};
use ganglion_model::{
    Activation,
    ClusterLayout::{Bundles, Panels},
};
use ganglion_npu::{Block, DenseBackend, Error, Options, Provider, open};

use crate::support::{ACTIVATIONS, Batch, Sample, alone, distance, has};

/// Everything is F16, and Hexagon's sigmoid is an approximation that costs up to 0.4%.
const HALVES: f32 = 0.006;
/// Weights that were rounded to 8 bits are off by 0.4% in each matrix, or 0.5% if a few stand out.
const BYTES: f32 = 0.015;

/// The simulated version is the whole process's, so each has a process of its own.
fn on_hexagon(version: u32, test: impl FnOnce(&mut dyn DenseBackend)) {
    if has("ORT_DYLIB_PATH") && has("GANGLION_QNN_PATH") {
        let mut options = Options::new(Provider::Qnn);
        options.simulate = Some(version);
        alone(&format!("v{version}"), |_| {}, || test(&mut *open(&options).unwrap()));
    }
}

fn check(backend: &mut dyn DenseBackend, sample: &Sample, activation: Activation, batch: &Batch) {
    let cluster = sample.clusters[0].0;
    let kept = matches!(cluster.gate.format, F32 | F16 | Bf16 | Q4_0 | Q5_0 | Q8_0 | Iq4Nl);
    let rounded = cluster.layout == Bundles || !kept;
    let [resident, streamed] = sample.errors(backend, activation, batch).unwrap();
    assert!(
        resident < if rounded { BYTES } else { HALVES } && streamed < HALVES,
        "off by {resident} resident and {streamed} streamed, with {activation:?} and {cluster:?}",
    );
}

#[test]
fn every_activation_at_every_batch_size_gives_the_definition() {
    on_hexagon(75, |backend| {
        let sample = Sample::new(Panels, 64, &[(64, [Q4_0; 3])]);
        // Batches of 32, 4 and 1.
        let batch = Batch { scales: vec![0.5; 37 * 64], ..sample.batch(37) };
        for activation in ACTIVATIONS {
            check(backend, &sample, activation, &batch);
        }
    });
}

#[test]
fn every_format_and_layout_gives_the_definition() {
    on_hexagon(75, |backend| {
        for &format in Format::ALL {
            let sample = Sample::new(Panels, 256, &[(256, [format; 3])]);
            check(backend, &sample, Activation::Silu, &sample.batch(1));
        }
        let sample = Sample::new(Bundles, 64, &[(40, [Q4_0; 3]), (11, [Q4_0; 3])]);
        check(backend, &sample, Activation::Relu, &sample.batch(2));
    });
}

#[test]
fn other_versions_of_hexagon_give_the_definition() {
    let sample = Sample::new(Panels, 64, &[(64, [Q4_0, Q4_0, Q8_0])]);
    for version in [69, 73, 79, 81] {
        on_hexagon(version, |backend| check(backend, &sample, Activation::Silu, &sample.batch(2)));
    }
}

#[test]
fn outputs_beyond_the_range_of_f16_are_still_found() {
    on_hexagon(75, |backend| {
        let sample = Sample::new(Panels, 64, &[(64, [Q4_0; 3])]);
        // From a few neurons that overflow to nearly all.
        for gain in [130.0, 160.0, 200.0, 600.0] {
            let mut batch = sample.batch(2);
            batch.inputs.iter_mut().for_each(|input| *input *= gain);
            check(backend, &sample, Activation::Silu, &batch);
        }
    });
}

/// The control. Version 68 has no `MatMulNBits`, which the CPU provider would gladly take over.
#[test]
fn a_graph_that_hexagon_cannot_take_is_refused() {
    on_hexagon(68, |backend| {
        let (sample, activation) = (Sample::new(Panels, 64, &[(64, [Q4_0; 3])]), Activation::Silu);
        let block = Block { activation, hidden: 64, clusters: &sample.borrowed() };
        let error = backend.load(block).unwrap_err().to_string();
        assert!(error.contains("QNN refused a graph") && error.contains("fallback"), "{error}");

        let batch = sample.batch(2);
        let streamed = batch.through(|job| backend.run_streamed(block, job)).unwrap();
        assert!(distance(&streamed, &sample.expected(activation, &batch)) < HALVES);
    });
}

#[test]
fn the_simulator_does_not_pass_for_an_npu() {
    if has("ORT_DYLIB_PATH") && has("GANGLION_QNN_PATH") {
        let error = open(&Options::new(Provider::Qnn)).err().unwrap();
        assert!(matches!(error, Error::Provider { cause, .. } if cause.contains("no Hexagon")));
    }
}
