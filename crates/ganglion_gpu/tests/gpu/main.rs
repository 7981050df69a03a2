//! Each shader against the CPU's scalar kernel, on whatever device there is. Mesa's software one will do.

mod attention;
#[path = "../../../ganglion_kernels/tests/common/blocks.rs"]
#[expect(dead_code, reason = "the rest is for the CPU's kernels")]
mod blocks;
mod devices;
mod elementwise;
mod failures;
mod products;

use std::time::Duration;

use ganglion_gpu::{Channel, Gpu, Options, SharedGpu, Sizes, wgpu::Features};
use ganglion_kernels::Kernels;
use ganglion_trace::Recorder;

const SCALAR: Kernels = Kernels::SCALAR;
const SIZES: Sizes =
    Sizes { words: 1 << 20, runs: 1 << 14, staging: 1 << 16, downloads: [1 << 18; 2] };

fn open(shared: SharedGpu, recorder: Recorder) -> Gpu {
    let mut options = Options::default();
    (options.shared, options.forced) = (Some(shared), true);
    Gpu::open(options, Duration::from_secs(120), recorder).unwrap()
}

/// A device with none of the optional features, and one with all that the adapter has.
fn gpus() -> impl Iterator<Item = Gpu> {
    [Features::empty(), Features::SHADER_F16 | Features::SUBGROUP].into_iter().filter_map(
        |features| {
            let (device, queue) = devices::request(features)?;
            let mut gpu = open(SharedGpu::new(device, queue), Recorder::off());
            gpu.allocate(SIZES).unwrap();
            Some(gpu)
        },
    )
}

fn read(gpu: &mut Gpu, at: usize, len: usize) -> Vec<f32> {
    let mut values = Vec::new();
    gpu.download(Channel::Results, Some(at..at + len));
    gpu.receive(Channel::Results, |all| values = all.to_vec()).unwrap();
    values
}

/// Values from -1 to 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let states = std::iter::successors(Some(seed), |it| {
        Some(it.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1))
    });
    states.skip(2).take(len).map(|it| (it >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

/// No value may be off by more than this `share` of the largest.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], share: f32, case: impl std::fmt::Debug) {
    let largest = expected.iter().fold(0.0_f32, |most, it| most.max(it.abs()));
    let error = found.iter().zip(expected).fold(0.0_f32, |most, (a, b)| most.max((a - b).abs()));
    assert!(
        found.len() == expected.len() && error < share * largest,
        "{case:?}: off by {error} of {largest}"
    );
}
