//! What the GPU is given, and what it gives back.

use ganglion_gpu::Rates;
use ganglion_kernels::KvFormat;
use ganglion_model::Quant;
use ganglion_plan::Bytes;
use ganglion_runtime::{Executor, Task};
use ganglion_tests::{Model, Outcome, greedy, run, submit};
use ganglion_trace::Recorder;

use crate::{CONTEXT, gpu_bytes, on_the_cpu, prompt, reply, start, tiny, with_gpu, with_gpu_for};

#[test]
fn with_room_for_all_a_token_is_one_submission() {
    for name in ["tiny-llama", "tiny-granite"] {
        let model = tiny(name);
        let Some(setup) = with_gpu(&model, 1.0) else { return };
        let (mut runtime, status) = start(&model, setup);
        let _updates = submit(&mut runtime, &prompt(20), Task::Generate(greedy(41)));
        runtime.step();
        let before = status.gpu_submissions();
        while runtime.step() {}
        assert_eq!((status.gpu_submissions() - before, status.share()), (40, 1.0), "{name}");
    }
}

#[test]
fn a_long_prompt_streams_through_a_mixture_without_waiting_for_its_routes() {
    let model = Model::family("mixtral", Quant::F32);
    let Some(mut setup) = with_gpu(&model, 0.0) else { return };
    let (whole, recorder) =
        (gpu_bytes(&mut start(&model, setup.clone()).0), Recorder::new(1 << 22));
    let clusters: u64 = model.pack.manifest().layout.clusters().map(|it| it.extent.len).sum();
    (setup.dense.status, setup.recorder) = (Default::default(), recorder.clone());
    setup.dense.gpu.simulated_card = Some(whole - clusters as usize / 2);
    setup.plan.pool += 1 << 20;
    setup.plan.tuning.cache = Some(Bytes(clusters / 8));
    let (stats, (mut runtime, status)) = (setup.stats.clone(), start(&model, setup));
    let (before, outcome) = (
        stats.get().flash_bytes.0,
        run(&mut runtime, &prompt(100), Task::Generate(greedy(1))).unwrap(),
    );
    assert_eq!((outcome.tokens, status.share()), (on_the_cpu(&model, &prompt(100), 1), 1.0));
    assert!(outcome.usage.lifetime_flash_bytes() > before + clusters / 8);

    let mut trace = Vec::new();
    recorder.write_chrome(&mut trace).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let waits =
        trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["name"] == "accelerator");
    let layers: Vec<_> = waits.filter_map(|it| it["args"]["layer"].as_u64()).collect();
    let last = model.pack.manifest().layout.layers.len() as u64 - 1;
    assert!(!layers.is_empty() && layers.iter().all(|&it| it == last), "{layers:?}");
}

#[test]
fn replies_that_share_a_prefix_and_their_steps_are_the_cpus_under_every_executor() {
    let executors = [Executor::Pool, Executor::SingleThreaded, Executor::MultiThreaded];
    let models = [
        tiny("tiny-granite"),
        Model::family("gemma3", Quant::F32),
        Model::family("qwen35moe", Quant::F32),
    ];
    for (model, executor) in models.iter().zip(executors) {
        let Some(mut setup) = with_gpu(model, 0.5) else { return };
        setup.executor = executor;
        let (mut runtime, status) = start(model, setup);
        let prompts = [prompt(45), [prompt(40), prompt(3)].concat(), vec![9, 8, 7]];
        let updates =
            prompts.each_ref().map(|it| submit(&mut runtime, it, Task::Generate(greedy(10))).0);
        while runtime.step() {}
        for (prompt, updates) in prompts.iter().zip(&updates) {
            assert_eq!(
                Outcome::collect(updates).unwrap().tokens,
                on_the_cpu(model, prompt, 10),
                "{executor:?}"
            );
        }
        assert_eq!(status.share(), 1.0);
    }
}

#[test]
fn a_suspension_frees_the_gpu_and_the_reply_goes_on_from_the_cpus_pages() {
    for (model, kv) in [
        (tiny("tiny-llama"), KvFormat::F16),
        (tiny("tiny-llama"), KvFormat::Q8),
        (Model::family("gemma3", Quant::F32), KvFormat::F16),
    ] {
        let mut workload = model.workload_with(kv);
        workload.context = Some(CONTEXT);
        let Some(setup) = with_gpu_for(&model, workload, 1.0) else { return };
        let (mut runtime, status) = start(&model, setup);
        let (held, (updates, _)) = (
            gpu_bytes(&mut runtime),
            submit(&mut runtime, &prompt(70), Task::Generate(greedy(12))),
        );
        (0..4).for_each(|_| _ = runtime.step());
        runtime.suspend();
        assert_eq!(gpu_bytes(&mut runtime), 0);
        runtime.resume();
        while runtime.step() {}
        assert_eq!(
            Outcome::collect(&updates).unwrap().tokens,
            on_the_cpu(&model, &prompt(70), 12),
            "{kv:?}"
        );
        assert_eq!((gpu_bytes(&mut runtime), status.share()), (held, 1.0));
    }
}

#[test]
fn shared_memory_follows_the_budget_and_a_cards_own_is_outside_it() {
    let model = tiny("tiny-granite");
    for card in [None, Some(1 << 26)] {
        let Some(mut setup) = with_gpu(&model, 1.0) else { return };
        setup.dense.gpu.simulated_card = card;
        let (mut small, (mut runtime, _)) = (setup.plan.clone(), start(&model, setup));
        let whole = gpu_bytes(&mut runtime);
        small.dense.iter_mut().for_each(|dense| dense.allowance = whole * 9 / 10);
        runtime.set_plan(small);
        let held = gpu_bytes(&mut runtime);
        assert!(
            if card.is_some() { held == whole } else { (1..whole * 9 / 10).contains(&held) },
            "{held} of {whole}"
        );
        assert_eq!(reply(&mut runtime, &prompt(20), 8), on_the_cpu(&model, &prompt(20), 8));
    }
}

#[test]
fn the_gpu_gets_only_what_it_is_the_faster_at() {
    const FAST: f64 = 1e15;
    fn rates(mut rates: Rates, matrix: f64, macs: f64) -> Rates {
        (rates.matrix, rates.macs, rates.upload, rates.latency, rates.dispatch) =
            (matrix, macs, FAST, 0.0, 0.0);
        rates
    }

    let model = tiny("tiny-granite");
    let shares = |simulated: fn(Rates) -> Rates| {
        let mut setup = with_gpu(&model, 1.0)?;
        setup.dense.simulated_gpu_rates = Some(simulated);
        let (mut runtime, status) = start(&model, setup);
        let _updates = submit(&mut runtime, &prompt(100), Task::Generate(greedy(20)));
        runtime.step();
        let prefill = (status.share(), status.gpu_submissions());
        while runtime.step() {}
        Some((
            prefill.0 > 0.9,
            status.gpu_submissions() > prefill.1,
            status.warning().is_some_and(|it| it.contains("slower")),
        ))
    };
    let Some(fast) = shares(|it| rates(it, FAST, FAST)) else { return };
    assert_eq!(fast, (true, true, false));
    assert_eq!(shares(|it| rates(it, 1e3, 1e3)), Some((false, false, true)));
    let slow_start = |it| {
        let mut rates = rates(it, FAST, FAST);
        rates.dispatch = 1.0;
        rates
    };
    assert_eq!(shares(slow_start), Some((false, false, false)));
}

#[test]
fn the_clusters_that_a_reply_keeps_needing_become_resident() {
    let model = tiny("tiny-granite");
    let Some(setup) = with_gpu(&model, 1.0) else { return };
    let whole = gpu_bytes(&mut start(&model, setup).0);
    let clusters: u64 = model.pack.manifest().layout.clusters().map(|it| it.extent.len).sum();
    let mut setup = with_gpu(&model, 0.0).unwrap();
    setup.dense.gpu.simulated_card = Some(whole - clusters as usize / 2);
    let (mut runtime, _) = start(&model, setup);
    let mut lookups = || {
        let outcome = run(&mut runtime, &prompt(4), Task::Generate(greedy(60))).unwrap();
        assert_eq!(outcome.tokens, on_the_cpu(&model, &prompt(4), 60));
        outcome.usage.decode.hits
    };
    let (first, _, last) = (lookups(), lookups(), lookups());
    assert!(last > first, "{first} hits, and then {last}");
}
