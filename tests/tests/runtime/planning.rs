//! The planner on devices of round figures, and the runtime under any tuning.

use std::sync::{Arc, Mutex};

use ganglion_model::Quant;
use ganglion_plan::{
    ActivationProfile, ActivationRecorder, BatchSplit, Bottleneck, Bytes, DenseRequest,
    DeviceProfile, Footprint, Plan, Planner, Tuning,
};
use ganglion_runtime::{Draft, Policy, Record, Task, replay};
use ganglion_tests::{Model, Setup, greedy, run};
use ganglion_trace::recording::Recording;

const PROMPT: [u32; 6] = [11, 12, 13, 14, 15, 16];

/// Flash of this speed at every size, and so slow a CPU that a tiny model's overheads do not count.
fn device(flash_mb_per_s: f64, cores: &str, dense: &str) -> DeviceProfile {
    let text = format!(
        "(version: 2, name: \"round\", origin: Assumed, memory_gb_per_s: 0.01,
          flash: (queues: 1, latency_us: 0, bandwidth: [(read_kib: 4, mb_per_s: {flash_mb_per_s})]),
          compute: (kernels: \"any\", cores: [{cores}], read_costs: []), dense: [{dense}])"
    );
    DeviceProfile::from_ron(text).unwrap()
}

fn cores(count: usize, speed: f64) -> String {
    format!(
        "(count: {count}, matrix_gb_per_s: {speed}, bundle_gb_per_s: {speed}, giga_macs_per_s: {speed}e2),"
    )
}

fn planner(
    model: &Model,
    plan: &Plan,
    activation: Option<ActivationProfile>,
    on: DeviceProfile,
) -> Planner {
    let manifest = model.pack.manifest();
    let activation = activation.unwrap_or_else(|| ActivationProfile::assumed(manifest, false));
    Planner::new(manifest, Footprint::of_file(&model.pack, plan.kv), activation, on)
}

/// The profile of a reply of 80 tokens, and what the engine counted of it.
fn watch(model: &Model, mut config: Setup) -> (ActivationProfile, ganglion_runtime::Counters) {
    let census = ActivationRecorder::new(model.pack.manifest(), config.reads_neurons(&model.pack));
    let census = Arc::clone(config.census.insert(Arc::new(Mutex::new(census))));
    let outcome = run(&mut model.start(config), &PROMPT, Task::Generate(greedy(81))).unwrap();
    (census.lock().unwrap().profile().unwrap(), outcome.usage.decode)
}

#[test]
fn a_format_that_is_slow_to_unpack_is_limited_by_the_cores_and_not_by_memory() {
    let model = Model::tiny("tiny-llama", Some(Quant::F32));
    let plan = model.config(&model.workload(96), 1.0).plan;
    let forecast = |formats: &str| {
        let plain = device(1.0, &cores(1, 0.01), "").to_ron();
        let text = plain.replace("read_costs:", &format!("formats: [{formats}], read_costs:"));
        planner(&model, &plan, None, DeviceProfile::from_ron(text).unwrap()).forecast(&plan)
    };
    let other = forecast("(format: iq2_xxs, first_row: 1e5, next_row: 1)");
    assert_eq!((other, other.bottleneck), (forecast(""), Bottleneck::Memory));

    // The core does a billion multiply-adds a second, and so ten thousand weights.
    let slow = forecast("(format: f32, first_row: 1e5, next_row: 1)");
    let layout = &model.pack.manifest().layout;
    let fixed = layout.layers.iter().flat_map(|layer| layer.matrices()).chain([layout.output]);
    let all = fixed.chain(layout.clusters().flat_map(|it| [it.gate, it.up, it.down]));
    let weights: usize = all.map(|tensor| tensor.rows * tensor.cols).sum();
    assert_eq!(slow.bottleneck, Bottleneck::Compute);
    assert!((slow.compute_seconds * 1e4 / weights as f64 - 1.0).abs() < 0.01, "{slow:?}");
}

#[test]
fn a_dense_model_is_as_fast_as_the_slower_of_memory_and_flash() {
    let model = Model::tiny("tiny-llama", Some(Quant::F32));
    let forecast = |share, flash| {
        let mut plan = model.config(&model.workload(96), share).plan;
        let planner = planner(&model, &plan, None, device(flash, &cores(2, 1.0), ""));
        planner.solve(&mut plan);
        planner.forecast(&plan)
    };
    let layout = &model.pack.manifest().layout;
    let clusters = layout.clusters().map(|it| it.extent.padded_len()).sum::<u64>() as f64;
    let footprint = Footprint::of_file(&model.pack, ganglion_kernels::KvFormat::F16);
    let touched = clusters + (layout.fixed.len as usize + footprint.kv_cache(128)) as f64;

    let resident = forecast(1.0, 0.1);
    assert_eq!((resident.bottleneck, resident.flash_bytes), (Bottleneck::Memory, 0.0));
    let rate = resident.decode_tokens_per_second * touched;
    assert!((rate / 10e6 - 1.0).abs() < 0.05, "{rate} bytes a second");

    let streamed = forecast(0.0, 0.1);
    assert_eq!((streamed.bottleneck, streamed.hit_rate), (Bottleneck::Flash, 0.0));
    let rate = streamed.decode_tokens_per_second * clusters;
    assert!((rate / 0.1e6 - 1.0).abs() < 0.05, "{rate} bytes a second");
}

#[test]
fn a_census_foretells_what_a_cache_of_next_to_nothing_reads() {
    for name in ["tiny-granite", "tiny-turbosparse", "tiny-turbosparse-mixtral"] {
        let model = Model::tiny(name, Some(Quant::F32));
        let mut config = model.config(&model.workload(96), 0.0);
        config.policy = "no-prefetch".parse().unwrap();
        let (mut plan, by_neuron) = (config.plan.clone(), config.reads_neurons(&model.pack));
        let (activation, counted) = watch(&model, config);
        assert_eq!(activation.tokens(), 80);

        plan.tuning.prefetch_depth = Some(0);
        let planner = planner(&model, &plan, Some(activation), device(1.0, &cores(2, 1.0), ""));
        let forecast = planner.forecast(&plan);
        let hits = counted.hit_rate();
        assert!((forecast.hit_rate - hits).abs() < 0.2, "{name}: {forecast:?}, {hits}");
        if !by_neuron {
            let read = counted.flash_bytes as f64 / 80.0;
            assert!((forecast.flash_bytes / read - 1.0).abs() < 0.2, "{forecast:?}, {read}");
        }
    }
}

#[test]
fn slow_cores_get_no_thread_and_a_faster_accelerator_gets_more_of_a_larger_batch() {
    let model = Model::tiny("tiny-llama", Some(Quant::F32));
    let mut workload = model.workload(96);
    workload.dense =
        Some(DenseRequest::new(ganglion_plan::DenseDevice::Onnx(ganglion_npu::Provider::Cpu)));
    let mut plan = workload.plan(Bytes::mib(1024)).unwrap();
    let phone = [cores(1, 1.0), cores(3, 0.8), cores(4, 0.2)].concat();
    assert_eq!(planner(&model, &plan, None, device(1.0, &phone, "")).threads(&plan), 4);

    // Middle cores that only add bandwidth are judged by what they add, not by what the little ones do.
    let class = |count, gb, macs| {
        format!(
            "(count: {count}, matrix_gb_per_s: {gb}, bundle_gb_per_s: {gb}, giga_macs_per_s: {macs}),"
        )
    };
    let phone = [class(1, 0.003, 100), class(3, 0.002, 30), class(4, 0.001, 1)].concat();
    assert_eq!(planner(&model, &plan, None, device(1.0, &phone, "")).threads(&plan), 4);

    // The CPU is bound by its arithmetic, and the accelerator takes 32 rows as quickly as one.
    let slow = "(count: 2, matrix_gb_per_s: 1, bundle_gb_per_s: 1, giga_macs_per_s: 0.001)";
    let mut shares = |rate: f64| {
        let npu = format!(
            "(provider: Cpu, launch_us: 0, batches: [(rows: 32, resident: {rate}, streamed: 1)])"
        );
        planner(&model, &plan, None, device(1.0, slow, &npu)).solve(&mut plan);
        [1, 4].map(|rows| plan.tuning.split(rows).dense)
    };
    // Two cores do 0.002 billion multiply-adds a second, so at that rate one row is shared evenly.
    assert_eq!(shares(0.002), [0.5, 0.8]);
    assert_eq!(shares(0.006), [0.75, 0.92]);
}

/// Tuning that differ from the usual in every way.
fn odd_tuning(plan: &Plan, clusters: u32, seed: usize) -> Tuning {
    let mut tuning = plan.tuning.clone();
    tuning.cache = Some(Bytes::from(plan.pool / (1 + seed)));
    (tuning.stream, tuning.longest_read) = (Bytes(seed as u64 * 60_000), Bytes(seed as u64 * 4096));
    tuning.hot_set = (0..clusters).filter(|cluster| cluster % 3 == seed as u32).collect();
    tuning.splits = vec![BatchSplit::new(1, Some(seed as f32 / 2.0), 0.0)];
    (tuning.read_depth, tuning.prefetch_depth) = (1 + seed, Some([0, 1, 4096][seed]));
    (tuning.prefill_chunk, tuning.draft_length, tuning.pinned) = (1 + 2 * seed, seed, false);
    tuning
}

#[test]
fn no_tuning_change_a_token() {
    for name in ["tiny-llama", "tiny-granite", "tiny-turbosparse-mixtral"] {
        let model = Model::tiny(name, Some(Quant::Q8_0));
        let clusters = model.pack.manifest().layout.clusters().count() as u32;
        let workload = model.workload(96);
        let reply = |plan: Plan| {
            let mut generation = greedy(24);
            generation.draft = Some(Draft::Lookup);
            run(&mut model.start(Setup::new(plan)), &PROMPT, Task::Generate(generation)).unwrap()
        };
        let expected = reply(model.config(&workload, 1.0).plan).tokens;
        for seed in 0..3 {
            let mut plan = model.config(&workload, 0.5).plan;
            plan.tuning = odd_tuning(&plan, clusters, seed);
            let outcome = reply(plan);
            assert_eq!(outcome.tokens, expected, "{name}, {seed}");
            assert!(seed > 0 || outcome.usage.drafted_tokens == 0, "{name} drafted");
        }
    }
}

#[test]
fn the_hot_set_is_in_memory_at_the_start_and_a_replay_knows_it() {
    let (model, folder) =
        (Model::tiny("tiny-llama", Some(Quant::F32)), tempfile::tempdir().unwrap());
    let (layout, path) = (&model.pack.manifest().layout, folder.path().join("run.npz"));
    let (all, last) = (layout.clusters().count(), layout.layers.last().unwrap().clusters.len());
    let mut config = model.config(&model.workload(96), 0.5);
    config.plan.tuning.hot_set = (all - last..all).map(|cluster| cluster as u32).collect();
    config.plan.tuning.prefetch_depth = Some(0);
    config.record = Some(Record { path: path.clone(), model: "tiny".into(), inputs: false });
    let mut runtime = model.start(config);

    let world = runtime.app_mut().world_mut();
    let (cached, sent) = std::sync::mpsc::channel();
    let look = move |pass: ganglion_runtime::Pass| {
        let hot = pass.clusters(pass.layers() - 1, 0);
        cached.send(hot.iter().filter(|&&cluster| pass.is_cached(cluster)).count()).unwrap();
    };
    bevy_ecs::system::RunSystemOnce::run_system_once(world, look).unwrap();
    assert_eq!(sent.recv(), Ok(last));

    let usage = run(&mut runtime, &PROMPT, Task::Generate(greedy(12))).unwrap().usage;
    runtime.finish_recording().unwrap();
    let (recording, on) = (Recording::open(&path).unwrap(), device(1.0, &cores(2, 1.0), ""));
    let books = |recording: Recording| {
        let all = replay(&Arc::new(recording), &Policy::default(), None, &on).unwrap().all;
        (all.hits, all.evictions, all.prefetches)
    };
    let ran = usage.lifetime;
    assert_eq!(books(recording.clone()), (ran.hits, ran.evictions, ran.prefetches));
    assert_ne!(books(Recording { tuning: None, ..recording.clone() }), books(recording));
}
