//! The back end on wgpu, against the definition of a block. A software device will do.

#[path = "npu/support.rs"]
#[expect(dead_code, reason = "the rest is for ONNX Runtime")]
mod support;

use std::io::{self, Write};

use ganglion_kernels::Format::{self, *};
use ganglion_model::{
    Activation,
    ClusterLayout::{Bundles, Panels},
};
use ganglion_npu::{DenseBackend, Error, Options, Provider, open};
use support::{ACTIVATIONS, Sample};

const FLOATS: f32 = 1e-5;
/// Activations are rounded to 8 bits, twice.
const BYTES: f32 = 0.02;

/// Without one the test is skipped, or under CI fails.
fn gpu() -> Option<Box<dyn DenseBackend>> {
    let mut options = Options::new(Provider::Gpu);
    options.forced = true;
    open(&options)
        .inspect_err(|cause| {
            assert!(std::env::var_os("CI").is_none(), "{cause}");
            // Past the harness, which hides what a passing test prints.
            _ = writeln!(io::stderr(), "skipped: {cause}");
        })
        .ok()
}

fn check(
    gpu: &mut dyn DenseBackend,
    sample: &Sample,
    activation: Activation,
    rows: usize,
    limit: f32,
) {
    let errors = sample.errors(gpu, activation, &sample.batch(rows)).unwrap();
    let cluster = sample.clusters[0].0;
    assert!(
        errors.iter().all(|&it| it < limit),
        "{errors:?} for {activation:?}, {rows} rows, {cluster:?}"
    );
}

#[test]
fn on_a_gpu_each_format_gives_the_definition_or_is_refused_by_name() {
    let Some(mut gpu) = gpu() else { return };
    let lacking = [Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Q1_0, Q2_0, Tq1_0, Tq2_0, Nvfp4];
    for &format in Format::ALL {
        let sample = Sample::new(Panels, 512, &[(256, [format; 3]); 2]);
        if lacking.contains(&format) {
            let refusal = sample.errors(&mut *gpu, Activation::Silu, &sample.batch(1)).unwrap_err();
            assert!(refusal.to_string().contains(&format.to_string()), "{refusal}");
        } else {
            check(
                &mut *gpu,
                &sample,
                Activation::Silu,
                3,
                if format.is_quantized() { BYTES } else { FLOATS },
            );
        }
    }
    let sparse = Sample::new(Bundles, 64, &[(16, [Q4_0; 3])]);
    assert!(matches!(
        sparse.errors(&mut *gpu, Activation::Relu, &sparse.batch(1)),
        Err(Error::Invalid(_))
    ));
}

#[test]
fn on_a_gpu_any_activation_sides_and_number_of_rows_will_do() {
    let Some(mut gpu) = gpu() else { return };
    let odd = Sample::new(Panels, 37, &[(21, [F32; 3]), (50, [F16, Bf16, F32])]);
    for (activation, rows) in ACTIVATIONS.into_iter().zip([1, 7, 9, 32, 33, 70]) {
        check(&mut *gpu, &odd, activation, rows, FLOATS);
    }
    let mixed = Sample::new(Panels, 1280, &[(256, [Q4K, Q4_0, Q6K]), (32, [Q4_0, F16, Q5_0])]);
    check(&mut *gpu, &mixed, Activation::Gelu, 41, BYTES);
}

#[test]
fn on_a_gpu_a_result_that_is_not_finite_is_an_error() {
    let Some(mut gpu) = gpu() else { return };
    for format in [F32, Q4_0] {
        let sample = Sample::new(Panels, 64, &[(32, [format; 3])]);
        let mut batch = sample.batch(2);
        batch.inputs.iter_mut().for_each(|input| *input *= 1e30);
        assert_eq!(sample.errors(&mut *gpu, Activation::Relu, &batch), Err(Error::NotFinite));
    }
}
