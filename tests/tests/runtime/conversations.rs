//! Many requests at once: each gets the text that it gets alone, and its fair turn.

use std::sync::{Arc, Mutex};

use async_channel::Receiver;
use bevy_ecs::prelude::*;
use ganglion_runtime::{
    Cancel, Draft, FinishReason, Layer, LayerSet, Owner, Priority, Runtime, Task, Update,
};
use ganglion_tests::{Model, Outcome, greedy, run, submit, submit_as};

fn granite() -> Model {
    Model::tiny("tiny-granite.gguf", None)
}

/// A prompt that shares nothing with one of another `seed`.
pub fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| 5 + (seed * 37 + i * (seed + 3)) % 200).collect()
}

pub fn task(tokens: usize) -> Task {
    Task::Generate(greedy(tokens))
}

pub fn alone(model: &Model, prompt: &[u32], tokens: usize) -> Vec<u32> {
    run(&mut model.start_with(512, 1.0), prompt, task(tokens)).unwrap().tokens
}

pub fn finish(runtime: &mut Runtime, updates: &Receiver<Update>) -> Outcome {
    while runtime.step() {}
    Outcome::collect(updates).unwrap()
}

#[test]
fn a_prefix_is_computed_once_for_requests_that_arrive_together() {
    let model = granite();
    let prompts = [1, 2, 3, 4].map(|seed| [prompt(0, 100), prompt(seed, 9)].concat());
    let mut runtime = model.start_with(512, 0.3);
    let requests = prompts.each_ref().map(|prompt| submit(&mut runtime, prompt, task(6)).0);
    let outcomes = requests.map(|updates| finish(&mut runtime, &updates));
    assert_eq!(outcomes.each_ref().map(|outcome| outcome.usage.reused_tokens), [0, 100, 100, 100]);
    assert_eq!(outcomes.map(|outcome| outcome.tokens), prompts.map(|p| alone(&model, &p, 6)));
}

#[test]
fn a_reply_streams_on_through_a_long_prompt() {
    let mut runtime = granite().start_with(512, 1.0);
    let (streaming, _) = submit(&mut runtime, &prompt(1, 4), task(50));
    runtime.step();
    let (long, _) = submit(&mut runtime, &prompt(2, 320), task(1));
    let mut steps = 0;
    while long.is_empty() {
        runtime.step();
        steps += 1;
    }
    assert_eq!((steps, streaming.len()), (5, 6));
}

#[test]
fn a_lower_priority_goes_slower_and_is_not_starved() {
    let model = granite();
    let mut runtime = model.start_with(512, 0.3);
    let (low, _) = submit_as(&mut runtime, &prompt(1, 4), task(30), Priority::Low, None);
    let (high, _) = submit_as(&mut runtime, &prompt(2, 4), task(30), Priority::High, None);
    (0..20).for_each(|_| assert!(runtime.step()));
    assert_eq!((low.len(), high.len()), (5, 20));
    assert_eq!(finish(&mut runtime, &low).tokens, alone(&model, &prompt(1, 4), 30));
}

#[test]
fn a_higher_priority_takes_the_memory_of_a_lower_which_then_goes_on() {
    let model = granite();
    // The budget has four pages, and each of these needs three.
    let mut runtime = model.start_with(128, 0.0);
    let (low, _) = submit_as(&mut runtime, &prompt(1, 70), task(20), Priority::Low, None);
    (0..9).for_each(|_| assert!(runtime.step()));
    let (high, _) = submit_as(&mut runtime, &prompt(2, 70), task(20), Priority::High, None);
    while !high.is_closed() {
        runtime.step();
    }
    assert!((1..20).contains(&low.len()), "{} tokens", low.len());
    assert_eq!(finish(&mut runtime, &low).tokens, alone(&model, &prompt(1, 70), 20));
    assert_eq!(finish(&mut runtime, &high).tokens, alone(&model, &prompt(2, 70), 20));
}

#[test]
fn requests_that_outgrow_the_budget_together_all_finish() {
    let model = granite();
    let drafting = model.workload(128).with_draft_model(model.workload(128));
    for draft in [None, Some(Draft::Lookup), Some(Draft::Model)] {
        let config = model.config(&drafting, 0.0);
        let mut runtime = model.try_start(Some(&model), config).unwrap();
        let mut generation = greedy(100);
        generation.draft = draft;
        let requests: Vec<_> = (0..5)
            .map(|seed| submit(&mut runtime, &prompt(seed, 20), Task::Generate(generation.clone())))
            .collect();
        for ((updates, _), seed) in requests.iter().zip(0..) {
            let tokens = finish(&mut runtime, updates).tokens;
            assert_eq!(tokens, alone(&model, &prompt(seed, 20), 100), "{draft:?}");
        }
    }
}

#[test]
fn each_conversation_keeps_its_own_cache_while_its_owner_lives() {
    let mut runtime = granite().start_with(512, 1.0);
    let mut turn = |prompt: &[u32], owner: &Owner| {
        let (updates, _) = submit_as(&mut runtime, prompt, task(1), Priority::Normal, Some(owner));
        finish(&mut runtime, &updates).usage.reused_tokens
    };
    let [a, b, c] = [(); 3].map(|()| Owner::default());
    assert_eq!([(1, &a), (2, &b), (3, &c)].map(|(seed, own)| turn(&prompt(seed, 40), own)), [0; 3]);
    drop(c);
    assert_eq!([(1, &a), (2, &b)].map(|(seed, own)| turn(&prompt(seed, 50), own)), [40; 2]);
    assert_eq!(turn(&prompt(3, 50), &Owner::default()), 0);
}

#[test]
fn kept_prompts_outlast_other_requests_until_they_are_the_oldest_or_are_continued() {
    let model = granite();
    let mut config = model.config(&model.workload(512), 1.0);
    config.kept_prompts = 2;
    let mut runtime = model.start(config);
    let mut reused =
        |(seed, len)| run(&mut runtime, &prompt(seed, len), task(1)).unwrap().usage.reused_tokens;
    assert_eq!([(1, 40), (2, 40), (1, 50), (2, 50)].map(&mut reused), [0, 0, 40, 40]);
    // However many turns one chat has, it takes one place.
    assert_eq!([(2, 60), (2, 70), (2, 80), (1, 60)].map(&mut reused), [50, 60, 70, 50]);
    assert_eq!([(3, 40), (4, 40), (2, 90)].map(&mut reused), [0; 3]);
}

#[test]
fn a_cancelled_prefill_is_kept_for_its_retry() {
    let model = granite();
    let mut config = model.config(&model.workload(512), 1.0);
    (config.kept_prompts, config.plan.tuning.prefill_chunk) = (2, 50);
    let mut runtime = model.start(config);
    let (updates, cancel) = submit(&mut runtime, &prompt(1, 200), task(4));
    (0..3).for_each(|_| assert!(runtime.step()));
    cancel.cancel();
    assert_eq!(finish(&mut runtime, &updates).reason, FinishReason::Cancelled);

    run(&mut runtime, &prompt(2, 10), task(1)).unwrap();
    let retry = run(&mut runtime, &prompt(1, 200), task(4)).unwrap();
    assert_eq!((retry.usage.reused_tokens, retry.tokens), (150, alone(&model, &prompt(1, 200), 4)));
}

#[test]
fn a_cancel_is_answered_before_the_next_layer_and_spares_the_rest_of_the_batch() {
    let model = granite();
    // In a prefill that is worth abandoning, and in a step that is not.
    for (len, steps_before) in [(60, 0), (4, 1)] {
        let mut runtime = model.start_with(512, 0.3);
        let (other, _) = submit(&mut runtime, &prompt(1, 4), task(12));
        runtime.step();
        let (updates, cancel) = submit(&mut runtime, &prompt(2, len), task(12));
        (0..steps_before).for_each(|_| assert!(runtime.step()));

        let (ended, heard) = (Arc::new(Mutex::new(Vec::new())), updates.clone());
        let seen = Arc::clone(&ended);
        let watch = move |mut layer: Local<usize>| {
            seen.lock().unwrap().push(heard.is_closed());
            *layer += 1;
            (*layer == 2).then(|| Cancel::cancel(&cancel));
        };
        runtime.app_mut().add_systems(Layer, watch.before(LayerSet::Attention));
        assert_eq!(finish(&mut runtime, &updates).reason, FinishReason::Cancelled);
        assert_eq!(ended.lock().unwrap()[..3], [false, false, true]);
        assert_eq!(finish(&mut runtime, &other).tokens, alone(&model, &prompt(1, 4), 12));
    }
}
