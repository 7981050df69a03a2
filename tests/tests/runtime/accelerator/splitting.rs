//! The split between the queues, on simulated time: work takes as long as each test says.

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use ganglion_plan::BatchSplit;
use ganglion_runtime::{Config, Pass, Policy, PolicyApp, Runtime, Stage, Task, Timing, WorkKind};
use ganglion_tests::{greedy, run, score, submit};

use super::{accelerated, prompt, tiny};
use crate::sparsity::device;

/// A machine whose CPU takes a microsecond for a row and a neuron.
#[derive(Clone, Default)]
struct Machine(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The accelerator's microseconds for a row and a neuron, by the kind and the number of rows.
    cost: Option<Box<dyn Fn(WorkKind, usize) -> f64 + Send>>,
    timings: Vec<Timing>,
}

impl Machine {
    fn new(config: &mut Config) -> Self {
        let (this, is_cpu) =
            (Self::default(), |kind| matches!(kind, WorkKind::Dense | WorkKind::Sparse));
        let own = this.clone();
        config.dense.clock = Some(Arc::new(move |timing @ Timing { kind, rows, work, .. }| {
            let mut state = own.0.lock().unwrap();
            state.timings.push(timing);
            let cost = if is_cpu(kind) { 1.0 } else { state.cost.as_ref().unwrap()(kind, rows) };
            Duration::from_secs_f64(work as f64 * cost / 1e6)
        }));
        this
    }

    fn set_cost(&self, cost: impl Fn(WorkKind, usize) -> f64 + Send + 'static) {
        self.0.lock().unwrap().cost = Some(Box::new(cost));
    }

    fn take_timings(&self) -> Vec<Timing> {
        mem::take(&mut self.0.lock().unwrap().timings)
    }
}

/// The part of the work that `kind` did, in the later half of the layers that had this many `rows`.
fn share(timings: &[Timing], kind: WorkKind, rows: usize) -> f64 {
    let timings: Vec<_> = timings.iter().filter(|timing| timing.rows == rows).collect();
    let later = timings[timings.len() / 2..].iter();
    let own: u64 = later.clone().filter(|it| it.kind == kind).map(|it| it.work).sum();
    own as f64 / later.map(|it| it.work).sum::<u64>() as f64
}

fn reply(runtime: &mut Runtime, tokens: usize) {
    run(runtime, &prompt(2), Task::Generate(greedy(tokens))).unwrap();
}

#[test]
fn work_moves_to_whichever_queue_finishes_sooner() {
    let model = tiny("tiny-llama");
    let (mut config, _) = accelerated(&model, 1.0, 1.0);
    let (machine, mut runtime) = (Machine::new(&mut config), model.start(config));
    // A layer is four equal blocks. The queues end together when the accelerator has 1 / (1 + cost).
    let costs = [(1.0, 0.5), (3.0, 0.25), (50.0, 0.0), (1.0 / 3.0, 0.75), (0.01, 1.0), (1.0, 0.5)];
    for (cost, expected) in costs {
        machine.set_cost(move |_, _| cost);
        reply(&mut runtime, 80);
        let found = share(&machine.take_timings(), WorkKind::Resident, 1);
        assert!((found - expected).abs() < 0.01, "{found} of the work at a cost of {cost}");
    }
}

#[test]
fn the_first_layer_has_the_plans_share() {
    let model = tiny("tiny-llama");
    for (dense, expected) in [(0.25, [192, 64]), (0.75, [64, 192])] {
        let (mut config, _) = accelerated(&model, 1.0, 1.0);
        config.plan.tuning.splits = vec![BatchSplit::new(1, None, dense)];
        let (machine, mut runtime) = (Machine::new(&mut config), model.start(config));
        machine.set_cost(|_, _| 1.0);
        score(&mut runtime, &prompt(1));
        let timings = machine.take_timings();
        assert_eq!([timings[0].work, timings[1].work], expected);
    }
}

#[test]
fn the_split_follows_the_batch_as_sequences_finish() {
    let model = tiny("tiny-llama");
    let (mut config, _) = accelerated(&model, 1.0, 1.0);
    let (machine, mut runtime) = (Machine::new(&mut config), model.start(config));
    // As on an NPU, a block takes as long for three rows as for one.
    machine.set_cost(|_, rows| 3.0 / rows as f64);
    let submit = |(first, tokens)| submit(&mut runtime, &[first], Task::Generate(greedy(tokens)));
    let _replies = [(7, 12), (8, 12), (9, 24)].map(submit);
    while runtime.step() {}
    let timings = machine.take_timings();
    let shares = [3, 1].map(|rows| share(&timings, WorkKind::Resident, rows));
    assert!((shares[0] - 0.5).abs() < 0.02 && (shares[1] - 0.25).abs() < 0.02, "{shares:?}");
}

#[test]
fn a_prefill_streams_clusters_only_where_that_is_faster() {
    let model = tiny("tiny-llama");
    let streamed = [0.05, 100.0].map(|cost| {
        let (mut config, _) = accelerated(&model, 0.4, 1.0);
        config.plan.tuning.prefill_chunk = 32;
        let (machine, mut runtime) = (Machine::new(&mut config), model.start(config));
        machine.set_cost(move |kind, _| if kind == WorkKind::Streamed { cost } else { 0.05 });
        score(&mut runtime, &prompt(256));
        share(&machine.take_timings(), WorkKind::Streamed, 32)
    });
    assert!(streamed[0] > 0.5 && streamed[1] < 0.05, "{streamed:?}");
}

#[test]
fn a_faster_accelerator_grows_the_hot_segment_and_a_slower_one_the_cold() {
    let model = tiny("tiny-turbosparse");
    let (mut config, _) = accelerated(&model, 0.5, 0.1);
    config.plan.tuning.splits = vec![BatchSplit::new(1, Some(0.3), 0.5)];
    config.flash.simulate = device(10_000, 1);
    // A policy that guesses nothing, and notes the size of the segment for whole clusters.
    let hot = Arc::new(AtomicU64::new(0));
    let own = Arc::clone(&hot);
    config.policy = Policy::new("watch", move |app| {
        let hot = Arc::clone(&own);
        app.replace(Stage::Prefetch, move |pass: Pass| hot.store(pass.cache_bytes(), SeqCst));
    });
    let (machine, mut runtime) = (Machine::new(&mut config), model.start(config));
    let mut hot_bytes = |cost: f64, tokens| {
        machine.set_cost(move |_, _| cost);
        reply(&mut runtime, tokens);
        hot.load(SeqCst)
    };
    // Replies of one length leave the cache one size.
    let sizes = [0.001, 1000.0, 0.001].map(|cost| hot_bytes(cost, 120));
    assert!(sizes[0] > sizes[1] * 11 / 10 && sizes[2] > sizes[1] * 11 / 10, "{sizes:?}");
}
