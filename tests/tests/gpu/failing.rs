//! Whatever becomes of the GPU, the CPU finishes the reply and the user hears of it once.

use std::{sync::mpsc, time::Duration};

use ganglion_gpu::{
    SharedGpu,
    wgpu::{Device, Features, Queue},
};
use ganglion_model::Quant;
use ganglion_runtime::{Runtime, Task};
use ganglion_tests::{Model, Outcome, greedy, score, submit};

use crate::{CONTEXT, devices, gpu_bytes, on_the_cpu, prompt, start, tiny, with_gpu};

#[track_caller]
fn assert_one_warning(runtime: &Runtime, cause: &str) {
    let warnings: Vec<_> =
        runtime.notices().iter().filter(|it| it.starts_with("the CPU takes")).collect();
    assert!(matches!(warnings[..], [only] if only.contains(cause)), "{warnings:?}");
}

/// Does something to the device in a prompt, and in a reply.
fn check<T>(timeout: Duration, cause: &str, harm: fn(&Device, &Queue) -> T) {
    for (model, steps) in [
        (tiny("tiny-granite"), 1),
        (tiny("tiny-llama"), 6),
        (Model::family("qwen35moe", Quant::F32), 1),
        (Model::family("lfm2", Quant::F32), 6),
    ] {
        let Some(mut setup) = with_gpu(&model, 0.5) else { return };
        let (device, queue) = devices::request(Features::empty()).unwrap();
        setup.dense.gpu.shared = Some(SharedGpu::new(device.clone(), queue.clone()));
        (setup.dense.timeout, setup.plan.tuning.prefill_chunk) = (timeout, 20);
        let (mut runtime, status) = start(&model, setup);
        let (updates, _) = submit(&mut runtime, &prompt(40), Task::Generate(greedy(12)));
        (0..steps).for_each(|_| _ = runtime.step());
        assert_eq!((status.warning(), status.share()), (None, 1.0));
        let _harm = harm(&device, &queue);
        while runtime.step() {}
        assert_eq!(Outcome::collect(&updates).unwrap().tokens, on_the_cpu(&model, &prompt(40), 12));
        assert_one_warning(&runtime, cause);
        assert_eq!(gpu_bytes(&mut runtime), 0);
    }
}

#[test]
fn a_device_that_is_lost_loses_no_token() {
    check(Duration::from_secs(120), "lost", |device, _| device.destroy());
}

#[test]
fn a_call_that_never_returns_loses_no_token() {
    // wgpu runs this in the next call that polls the device, which is the engine's.
    check(Duration::from_secs(5), "did not answer", |_, queue| {
        let (release, held) = mpsc::channel::<()>();
        queue.on_submitted_work_done(move || _ = held.recv());
        release
    });
}

/// Its limit on address space is the whole process's, so it runs itself again alone.
#[test]
#[cfg(target_os = "linux")]
fn a_device_whose_memory_an_app_has_taken_loses_no_token() {
    use std::{env, fs, iter, process::Command};

    use futures_lite::future::block_on;
    use ganglion_gpu::wgpu::{BufferDescriptor, BufferUsages, DeviceType, ErrorFilter};
    use rustix::process::{Resource, Rlimit, setrlimit};

    const ALONE: &str = "GANGLION_TEST_ALONE";
    let model = tiny("tiny-granite");
    let Some(mut setup) = with_gpu(&model, 1.0) else { return };
    if env::var_os(ALONE).is_none() {
        let mut command = Command::new(env::current_exe().unwrap());
        let output = command.args(["an_app_has_taken"]).env(ALONE, "1").output().unwrap();
        return assert!(
            output.status.success() && output.stdout.windows(8).any(|it| it == b"1 passed"),
            "{output:?}"
        );
    }
    let (device, queue) = devices::request(Features::empty()).unwrap();
    setup.dense.gpu.shared = Some(SharedGpu::new(device.clone(), queue));
    let larger = setup.plan.clone();
    setup.plan.dense.iter_mut().for_each(|dense| dense.allowance = 3 << 19);
    let (expected, mut runtime) = (on_the_cpu(&model, &prompt(40), 12), model.start(setup));
    let (updates, _) = submit(&mut runtime, &prompt(40), Task::Generate(greedy(12)));
    (0..3).for_each(|_| _ = runtime.step());

    if device.adapter_info().device_type == DeviceType::Cpu {
        let pages: u64 = fs::read_to_string("/proc/self/statm")
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        let limit = Some(pages * ganglion_flash::page_size() as u64 + (48 << 20));
        setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
    }
    let take = |size| {
        let scope = device.push_error_scope(ErrorFilter::OutOfMemory);
        let buffer = device.create_buffer(&BufferDescriptor {
            label: None,
            size,
            usage: BufferUsages::STORAGE,
            mapped_at_creation: false,
        });
        block_on(scope.pop()).is_none().then_some(buffer)
    };
    let _taken: Vec<_> =
        [1 << 26, 1 << 16].into_iter().flat_map(|size| iter::from_fn(move || take(size))).collect();
    runtime.set_plan(larger);
    while runtime.step() {}
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, expected);
    assert_one_warning(&runtime, "out of memory");
}

#[test]
fn a_gpu_without_room_or_shaders_warns_once_and_changes_no_bit() {
    for (model, card, cause) in [
        (tiny("tiny-granite"), 1 << 10, "no room"),
        (Model::tiny("tiny-low-bit.gguf", None), 1 << 30, "no shader"),
    ] {
        let Some(mut setup) = with_gpu(&model, 1.0) else { return };
        setup.dense.gpu.simulated_card = Some(card);
        let mut runtime = model.start(setup);
        assert_one_warning(&runtime, cause);
        assert!(
            score(&mut runtime, &prompt(24)).bits()
                == score(&mut model.start_with(CONTEXT, 1.0), &prompt(24)).bits()
        );
    }
}
