//! Everything at once, in budgets of a few states.

use ganglion_runtime::{Draft, FinishReason, Owner, Priority};
use ganglion_tests::{Outcome, greedy, submit_as};
use proptest::{collection::vec, prelude::*, sample::select};

use super::{family, rewinding::on_each_layer, state_bytes};
use crate::{
    conversations::{alone, prompt},
    drafting,
};

const REPLY: usize = 10;

/// A request, and what happens to the runtime after it arrives.
#[derive(Debug)]
struct Arrival {
    prompt: Vec<u32>,
    draft: Option<Draft>,
    best_of: Option<usize>,
    priority: Priority,
    owner: usize,
    /// How many states the budget has room for, beyond its least.
    states: usize,
    steps: usize,
    is_cancelled: bool,
}

prop_compose! {
    fn arrival()(
        (shared, seed, own) in (0..60_usize, 1..3_u32, 1..30_usize),
        draft in select(vec![None, Some(Draft::Lookup), Some(Draft::Model)]),
        best_of in select(vec![None, None, Some(3)]),
        priority in select(vec![Priority::Low, Priority::Normal, Priority::High]),
        (owner, steps) in (0..3_usize, 0..12_usize),
        states in select(vec![0, 1, 2, 4, 8, 30]),
        is_cancelled in prop::bool::weighted(0.15),
    ) -> Arrival {
        let prompt = [prompt(0, shared), prompt(seed, own)].concat();
        Arrival { prompt, draft, best_of, priority, owner, states, steps, is_cancelled }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(10))]

    #[test]
    fn every_request_ends_with_the_text_that_it_gets_alone(
        name in select(vec!["qwen35moe", "lfm2"]),
        arrivals in vec(arrival(), 6),
        interrupts in vec(1..150_usize, 12),
    ) {
        let model = family(name);
        let mut workload = model.workload(100).with_draft_model(model.workload(100));
        workload.threads = 1;
        let config = model.config(&workload, 0.0);
        let (least, interrupt) = (config.plan.clone(), config.interrupt.clone());
        let mut runtime =
            model.try_start(Some(&model), config).unwrap();
        on_each_layer(&mut runtime, move |at| _ = interrupts.contains(&at).then(|| interrupt.raise()));

        let (owners, mut replies) = ([(); 3].map(|()| Owner::default()), Vec::new());
        for arrival in &arrivals {
            let (mut generation, mut plan) = (greedy(REPLY), least.clone());
            generation.best_of = arrival.best_of;
            plan.pool += arrival.states * state_bytes(&model);
            let (task, owner) = (drafting::task(&generation, arrival.draft), &owners[arrival.owner]);
            let (updates, cancel) =
                submit_as(&mut runtime, &arrival.prompt, task, arrival.priority, Some(owner));
            runtime.set_plan(plan);
            (0..arrival.steps).for_each(|_| _ = runtime.step());
            arrival.is_cancelled.then(|| cancel.cancel());
            replies.push(updates);
        }
        prop_assert!((0..5000).any(|_| !runtime.step()), "the requests never end");

        for (arrival, updates) in arrivals.iter().zip(&replies) {
            let Outcome { tokens, reason, .. } = Outcome::collect(updates).unwrap();
            let len = if reason == FinishReason::Cancelled { tokens.len() } else { REPLY };
            prop_assert_eq!(&tokens, &alone(&model, &arrival.prompt, REPLY)[..len]);
        }
    }
}
