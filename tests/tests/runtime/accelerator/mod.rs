//! An accelerator behind the dense queue: what it computes, and what it spares the CPU and flash.

mod failing;
mod mock;
mod splitting;

use std::sync::{Arc, atomic::Ordering::SeqCst};

use ganglion_model::Quant;
use ganglion_npu::Provider;
use ganglion_plan::{Bytes, DenseFootprint, DenseRequest};
use ganglion_runtime::{Config, Draft, Executor, Policy, Runtime, Task};
use ganglion_tests::{Expected, Model, Outcome, Setup, greedy, run, score, submit};
use mock::{Failure, Mock, Tally};

const CONTEXT: usize = 256;

fn tiny(name: &str) -> Model {
    Model::tiny(name, Some(Quant::F32))
}

fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|index| 5 + index * 37 % 200).collect()
}

/// Settings with a mock that has a share of the memory that every cluster would take it, and with
/// room in the cache for another share.
fn accelerated(model: &Model, sessions: f64, cache: f64) -> (Setup, Arc<Tally>) {
    let all = DenseFootprint::of(model.pack.manifest()).fit(Provider::Cpu, usize::MAX).bytes;
    let (mut workload, mut request) = (
        model.workload(CONTEXT),
        DenseRequest::new(ganglion_plan::DenseDevice::Onnx(Provider::Cpu)),
    );
    request.sessions = Some(Bytes((all as f64 * sessions) as u64));
    workload.dense = Some(request);
    let mut config = model.config(&workload, cache);
    let tally = use_mock(&mut config, None);
    (config, tally)
}

fn use_mock(config: &mut Config, failure: Option<(Failure, usize)>) -> Arc<Tally> {
    let tally = Arc::<Tally>::default();
    let own = Arc::clone(&tally);
    config.dense.backend = Some(Arc::new(move |_| Ok(Box::new(Mock::new(&own, failure)))));
    tally
}

fn generate(model: &Model, config: Setup, count: usize) -> Outcome {
    run(&mut model.start(config), &prompt(20), Task::Generate(greedy(count))).unwrap()
}

fn on_the_cpu(model: &Model, count: usize) -> Outcome {
    generate(model, model.config(&model.workload(CONTEXT), 1.0), count)
}

#[test]
fn every_kind_of_model_has_the_cpus_logits_under_every_executor() {
    let executors = [Executor::Pool, Executor::SingleThreaded, Executor::MultiThreaded];
    let names = ["llama", "granite", "turbosparse", "turbosparse-mixtral", "prosparse"];
    for (index, name) in names.into_iter().enumerate() {
        // The split, and so the rounding, varies from run to run. These tokens have no close calls.
        let mut tokens = Expected::read(&format!("tiny-{name}/expected.safetensors")).tokens;
        tokens.truncate(40);
        let model = tiny(&format!("tiny-{name}"));
        let expected = score(&mut model.start_with(CONTEXT, 1.0), &tokens).logits.concat();
        let peak = expected.iter().fold(0.0, |peak, logit| logit.abs().max(peak));
        // With a fixed share of 1, all that a prefill has in memory is streamed.
        let cases = [(1.0, 40, Some(1.0)), (0.5, 40, Some(1.0)), (0.0, 40, None), (0.4, 3, None)];
        for (case, (cache, max_rows, share)) in (index..).zip(cases) {
            let (mut config, tally) = accelerated(&model, 0.5, cache);
            (config.executor, config.plan.tuning.prefill_chunk) = (executors[case % 3], max_rows);
            config.dense.share = share;
            let (status, case) = (Arc::clone(&config.dense.status), format!("{name}, case {case}"));

            let found = score(&mut model.start(config), &tokens).logits.concat();
            assert_eq!((found.len(), status.warning()), (expected.len(), None), "{case}");
            let errors = found.iter().zip(&expected).map(|(a, b)| (a - b).abs());
            let error = errors.fold(0.0, f32::max);
            assert!(error < 2e-3 * peak, "{case}: off by {error} of {peak}");
            assert!(status.share() > 0.0, "{case}");
            if cache == 1.0 {
                assert!(tally.streamed.load(SeqCst) > 0 && status.share() == 1.0, "{case}");
            }
        }
    }
}

#[test]
fn every_policy_and_a_draft_model_run_beside_the_accelerator() {
    let model = tiny("tiny-turbosparse");
    let expected = on_the_cpu(&model, 4).tokens;
    for name in Policy::names().filter(|&name| !["belady", "sparse-only"].contains(&name)) {
        let (mut config, _) = accelerated(&model, 0.5, 0.3);
        (config.policy, config.dense.share) = (name.parse().unwrap(), Some(0.5));
        let outcome = generate(&model, config, 4);
        assert_eq!(outcome.tokens, expected, "{name}");
        assert!(outcome.usage.lifetime.neurons_accelerated > 0, "{name}");
    }

    let mut workload = model.workload(CONTEXT).with_draft_model(model.workload(CONTEXT));
    workload.dense = Some(DenseRequest::new(ganglion_plan::DenseDevice::Onnx(Provider::Cpu)));
    let (mut config, mut generation) = (model.config(&workload, 0.3), greedy(4));
    use_mock(&mut config, None);
    generation.draft = Some(Draft::Model);
    let mut runtime = model.try_start(Some(&model), config).unwrap();
    let outcome = run(&mut runtime, &prompt(20), Task::Generate(generation)).unwrap();
    assert_eq!(outcome.tokens, expected);
    assert!(outcome.usage.drafted_tokens > 0 && outcome.usage.lifetime.neurons_accelerated > 0);
}

#[test]
fn what_the_accelerator_holds_is_not_read_and_leaves_its_slots_to_the_rest() {
    for name in ["tiny-llama", "tiny-granite", "tiny-turbosparse"] {
        let model = tiny(name);
        let (mut config, _) = accelerated(&model, 1.0, 0.0);
        (config.dense.share, config.plan.holds_table) = (Some(1.0), true);
        assert_eq!(generate(&model, config, 16).usage.decode.reads, 0, "{name}");
    }

    // Neither has room for the model. Between them they have, unless they hold the same clusters.
    let model = tiny("tiny-llama");
    let reads = |share| {
        let (mut config, _) = accelerated(&model, 0.6, 0.4);
        (config.dense.share, config.plan.holds_table) = (Some(share), true);
        let mut runtime = model.start(config);
        let mut reply = || run(&mut runtime, &prompt(8), Task::Generate(greedy(16))).unwrap();
        reply();
        reply().usage.decode.reads
    };
    assert!(reads(0.0) > 0);
    assert_eq!(reads(1.0), 0);
}

#[test]
fn a_cluster_that_a_policy_places_on_the_sparse_queue_stays_on_the_cpu() {
    let model = tiny("tiny-granite");
    for cache in [0.3, 1.0] {
        let (mut config, _) = accelerated(&model, 0.5, cache);
        (config.policy, config.dense.share) = ("sparse-only".parse().unwrap(), Some(1.0));
        assert_eq!(generate(&model, config, 4).usage.lifetime.neurons_accelerated, 0);
    }
}

#[test]
fn sessions_follow_the_budget_and_a_suspension_in_mid_reply() {
    let model = tiny("tiny-llama");
    let (config, tally) = accelerated(&model, 1.0, 0.3);
    let (large, status) = (config.plan.clone(), Arc::clone(&config.dense.status));
    let mut runtime = model.start(config);
    let (updates, _) = submit(&mut runtime, &prompt(20), Task::Generate(greedy(24)));
    let mut after = |change: &dyn Fn(&mut Runtime)| {
        change(&mut runtime);
        let at_once = tally.neurons.load(SeqCst);
        (0..3).for_each(|_| _ = runtime.step());
        (at_once, tally.neurons.load(SeqCst))
    };

    // The model has three layers of 256 neurons.
    assert_eq!(after(&|_| {}), (768, 768));
    let (at_once, later) = after(&|it| it.set_plan(accelerated(&model, 0.5, 0.3).0.plan));
    assert!(at_once <= later && (1..=384).contains(&later), "{at_once}, and then {later}");
    assert_eq!(after(&|it| it.suspend()), (0, 0));
    assert_eq!(after(&|it| it.resume()).1, later);
    assert_eq!(status.warning(), None);
    assert_eq!(after(&|it| it.set_plan(accelerated(&model, 0.0, 0.3).0.plan)), (0, 0));
    assert!(status.warning().unwrap().contains("no room"));
    assert_eq!(after(&|it| it.set_plan(large.clone())).1, 768);

    while runtime.step() {}
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, on_the_cpu(&model, 24).tokens);
}

#[test]
fn a_kv_cache_that_an_accelerator_computed_is_not_taken_for_an_exact_one() {
    let model = tiny("tiny-llama");
    let fingerprint = |sessions| model.start(accelerated(&model, sessions, 1.0).0).kv_fingerprint();
    let exact = model.start_with(CONTEXT, 1.0).kv_fingerprint();
    assert_ne!(fingerprint(1.0), exact);
    assert_eq!(fingerprint(0.0), exact);
}
