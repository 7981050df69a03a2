//! Everything at once, in budgets of a few states or windows.

use ganglion_kernels::KvFormat;
use ganglion_plan::Footprint;
use ganglion_runtime::{Draft, FinishReason, Owner, Priority, Runtime};
use ganglion_tests::{Outcome, greedy, submit_as};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::{
    conversations::{alone, prompt},
    drafting,
    support::{family, on_each_layer, reused_for},
};

/// A request, and what happens to the runtime after it arrives.
#[derive(Debug)]
struct Arrival {
    prompt: Vec<u32>,
    draft: Option<Draft>,
    best_of: Option<usize>,
    priority: Priority,
    owner: usize,
    /// How many snapshots the budget has room for, beyond its least.
    snapshots: usize,
    steps: usize,
    is_cancelled: bool,
}

prop_compose! {
    /// Its prompt has less than nine times `scale` tokens.
    fn arrival(scale: usize)(
        (shared, seed, own) in (0..6 * scale, 1..3_u32, 1..3 * scale),
        draft in select(vec![None, Some(Draft::Lookup), Some(Draft::Model)]),
        best_of in select(vec![None, None, Some(3)]),
        priority in select(vec![Priority::Low, Priority::Normal, Priority::High]),
        (owner, steps) in (0..3_usize, 0..12_usize),
        snapshots in select(vec![0, 1, 2, 4, 8, 30]),
        is_cancelled in prop::bool::weighted(0.15),
    ) -> Arrival {
        let prompt = [prompt(0, shared), prompt(seed, own)].concat();
        Arrival { prompt, draft, best_of, priority, owner, snapshots, steps, is_cancelled }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(10))]

    #[test]
    fn every_request_to_a_recurrent_model_ends_with_the_text_that_it_gets_alone(
        name in select(vec!["qwen35moe", "lfm2", "qwen4exp", "nemotronhmoe"]),
        arrivals in vec(arrival(10), 6),
        interrupts in vec(1..150_usize, 12),
    ) {
        check(name, 10, &arrivals, interrupts);
    }

    #[test]
    fn every_request_to_a_windowed_model_ends_with_the_text_that_it_gets_alone(
        name in select(vec!["gemma4moe", "mistral"]),
        arrivals in vec(arrival(32), 6),
        interrupts in vec(1..300_usize, 12),
    ) {
        check(name, 32, &arrivals, interrupts);
    }
}

/// Each reply has `scale` tokens, which fills the context after the longest prompt.
fn check(name: &str, scale: usize, arrivals: &[Arrival], interrupts: Vec<usize>) {
    let (model, context) = (family(name), 10 * scale);
    let snapshot = Footprint::of_file(&model.pack, KvFormat::F16).snapshot(context);
    let mut workload = model.workload(context).with_draft_model(model.workload(context));
    workload.threads = 1;
    let config = model.config(&workload, 0.0);
    let (least, interrupt) = (config.plan.clone(), config.interrupt.clone());
    let mut runtime = model.try_start(Some(&model), config).unwrap();
    on_each_layer(&mut runtime, move |at| _ = interrupts.contains(&at).then(|| interrupt.raise()));

    let (owners, mut replies) = ([(); 3].map(|()| Owner::default()), Vec::new());
    let mut room = workload.breakdown().kv_cache.to_usize();
    let step = |runtime: &mut Runtime, room| {
        let goes_on = runtime.step();
        assert!(runtime.kv_memory() <= room, "the KV caches are over the budget");
        goes_on
    };
    for arrival in arrivals {
        let (mut generation, mut plan) = (greedy(scale), least.clone());
        generation.best_of = arrival.best_of;
        plan.pool += arrival.snapshots * snapshot;
        room = workload.breakdown().kv_cache.to_usize() + arrival.snapshots * snapshot;
        let (task, owner) = (drafting::task(&generation, arrival.draft), &owners[arrival.owner]);
        let (updates, cancel) =
            submit_as(&mut runtime, &arrival.prompt, task, arrival.priority, Some(owner));
        runtime.set_plan(plan);
        (0..arrival.steps).for_each(|_| _ = step(&mut runtime, room));
        arrival.is_cancelled.then(|| cancel.cancel());
        replies.push(updates);
    }
    assert!((0..10_000).any(|_| !step(&mut runtime, room)), "the requests never end");

    let mut said = Vec::new();
    for (arrival, updates) in arrivals.iter().zip(&replies) {
        let Outcome { tokens, reason, .. } = Outcome::collect(updates).unwrap();
        let len = if reason == FinishReason::Cancelled { tokens.len() } else { scale };
        assert_eq!(&tokens, &alone(&model, &arrival.prompt, scale)[..len]);
        said = [&arrival.prompt[..], &tokens].concat();
    }
    reused_for(&model, &mut runtime, &said);
}
