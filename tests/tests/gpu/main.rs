//! The engine on whatever GPU there is. Mesa's software one will do.

#[path = "../../../crates/ganglion_gpu/tests/gpu/devices.rs"]
mod devices;
mod failing;
mod families;
mod sharing;

use std::{sync::Arc, time::Duration};

use bevy_ecs::prelude::Query;
use ganglion_gpu::{SharedGpu, wgpu::Features};
use ganglion_model::Quant;
use ganglion_plan::{DenseDevice, DenseRequest, Workload};
use ganglion_runtime::{DenseStatus, Runtime, Segment, SegmentKind, Task};
use ganglion_tests::{Model, Setup, greedy, run};

const CONTEXT: usize = 160;

fn tiny(name: &str) -> Model {
    Model::tiny(name, Some(Quant::F32))
}

fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|index| 5 + index * 37 % 200).collect()
}

/// Settings that give a GPU all that it can do, with room in the CPU's cache for a `share` of the clusters.
fn with_gpu(model: &Model, share: f64) -> Option<Setup> {
    with_gpu_for(model, model.workload(CONTEXT), share)
}

fn with_gpu_for(model: &Model, mut workload: Workload, share: f64) -> Option<Setup> {
    let (device, queue) = devices::request(Features::SHADER_F16 | Features::SUBGROUP)?;
    workload.dense = Some(DenseRequest::new(DenseDevice::Gpu));
    let mut setup = model.config(&workload, share);
    setup.dense.gpu.shared = Some(SharedGpu::new(device, queue).frame_share(1.0, Duration::MAX));
    (setup.dense.gpu.forced, setup.dense.timeout) = (true, Duration::from_secs(120));
    // The pool is to stay as it is, so the GPU has no more of the budget than it needs.
    let dense = setup.plan.dense.as_mut().unwrap();
    if share < 1.0 {
        dense.allowance = 1 << 20;
        dense.sessions = 1 << 20;
        setup.dense.gpu.simulated_card = Some(1 << 26);
    }
    Some(setup)
}

fn start(model: &Model, setup: Setup) -> (Runtime, Arc<DenseStatus>) {
    let status = Arc::clone(&setup.dense.status);
    (model.start(setup), status)
}

/// What the GPU holds.
fn gpu_bytes(runtime: &mut Runtime) -> usize {
    let sum = |segments: Query<&Segment>| {
        segments
            .iter()
            .filter(|it| it.kind() == SegmentKind::Accelerator)
            .map(Segment::used)
            .sum::<u64>()
    };
    runtime.inspect(bevy_ecs::system::IntoSystem::into_system(sum)).unwrap() as usize
}

fn reply(runtime: &mut Runtime, prompt: &[u32], count: usize) -> Vec<u32> {
    run(runtime, prompt, Task::Generate(greedy(count))).unwrap().tokens
}

fn on_the_cpu(model: &Model, prompt: &[u32], count: usize) -> Vec<u32> {
    reply(&mut model.start_with(CONTEXT, 1.0), prompt, count)
}
