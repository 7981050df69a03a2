//! Best-of-N: one prefill, shared steps, and each candidate the reply that its seed gives alone.

use std::{
    collections::HashSet,
    fs,
    sync::{Arc, Mutex},
};

use bevy_ecs::prelude::*;
use ganglion_runtime::{
    Draft, Error, FinishReason, Generation, Layer, LayerSet, Owner, Pass, Priority, Runtime, Task,
};
use ganglion_tests::{Expected, Model, Outcome, greedy, run, score, submit, submit_as};
use ganglion_text::Sampling;

fn granite() -> Model {
    Model::tiny("tiny-granite.gguf", None)
}

/// A page and a part of one.
fn prompt() -> Vec<u32> {
    (0..40).map(|i| 5 + i * 7 % 200).collect()
}

fn best_of(count: usize, tokens: usize) -> Generation {
    let mut generation = greedy(tokens);
    generation.sampling = Sampling::default().with_temperature(2.0).with_repetition_penalty(1.2);
    generation.best_of = Some(count);
    generation
}

/// Four candidates that stop strings end at different times.
fn ragged() -> Generation {
    let mut generation = best_of(4, 24);
    generation.stops = vec!["a".into(), "he".into()];
    generation
}

fn generate(runtime: &mut Runtime, generation: &Generation) -> Outcome {
    run(runtime, &prompt(), Task::Generate(generation.clone())).unwrap()
}

/// How many rows each step has had.
fn count_rows(runtime: &mut Runtime) -> Arc<Mutex<Vec<usize>>> {
    let steps = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&steps);
    let watch = move |pass: Pass| {
        seen.lock().unwrap().extend((pass.layer() == 0).then(|| pass.rows()));
    };
    runtime.app_mut().add_systems(Layer, watch.before(LayerSet::Attention));
    steps
}

fn mean_log_softmax(rows: &[Vec<f32>], tokens: &[u32]) -> f64 {
    let each = rows.iter().zip(tokens).map(|(row, &token)| {
        let mass: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        f64::from(row[token as usize]) - mass.ln()
    });
    each.sum::<f64>() / tokens.len() as f64
}

#[test]
fn the_prompt_is_computed_once_and_the_batch_shrinks_as_candidates_end() {
    let mut runtime = granite().start_with(256, 1.0);
    let steps = count_rows(&mut runtime);
    let outcome = generate(&mut runtime, &ragged());
    let lengths: Vec<_> = outcome.candidates.iter().map(|own| own.tokens.len()).collect();
    assert!(HashSet::<&usize>::from_iter(&lengths).len() > 2, "{lengths:?}");

    let live = (1..).map(|made| lengths.iter().filter(|&&len| len > made).count());
    let expected: Vec<_> = [40].into_iter().chain(live.take_while(|&rows| rows > 0)).collect();
    assert_eq!(*steps.lock().unwrap(), expected);
    let usage = outcome.usage;
    assert_eq!((usage.prompt_tokens, usage.reused_tokens), (40, 0));
    assert_eq!(usage.generated_tokens, outcome.tokens.len());
    let decoded = usage.decode_tokens_per_second() * usage.decode_time.as_secs_f64();
    assert_eq!(decoded.round() as usize, expected[1..].iter().sum::<usize>());
}

#[test]
fn the_counters_cover_every_step_after_the_first() {
    let model = granite();
    for seed in 0..4 {
        let (mut runtime, mut generation) = (model.start_with(256, 0.3), ragged());
        generation.sampling.seed = seed;
        let usage = generate(&mut runtime, &generation).usage;
        let now = run(&mut runtime, &[1], Task::Generate(greedy(0))).unwrap().usage.lifetime;
        let prefill = generate(&mut model.start_with(256, 0.3), &greedy(1)).usage.lifetime;
        assert_eq!(usage.lifetime, now);
        assert_eq!(usage.decode.lookups, now.lookups - prefill.lookups);
    }
}

#[test]
fn the_winner_has_the_highest_mean_log_probability_by_the_models_own_logits() {
    let mut runtime = granite().start_with(256, 1.0);
    let mut winners = HashSet::new();
    for seed in 0..4 {
        let mut generation = ragged();
        (generation.sampling.seed, generation.ignore_end) = (seed, false);
        let outcome = generate(&mut runtime, &generation);
        let mut means = Vec::new();
        for own in &outcome.candidates {
            let logits = score(&mut runtime, &[prompt(), own.tokens.clone()].concat()).logits;
            means.push(mean_log_softmax(&logits[39..], &own.tokens));
            assert!((own.mean_log_probability - means[means.len() - 1]).abs() < 1e-4);
        }
        let winner = means.iter().position(|mean| means.iter().all(|other| mean >= other));
        assert_eq!(outcome.winner, winner);
        let best = &outcome.candidates[winner.unwrap()];
        assert_eq!((&outcome.text, outcome.reason), (&best.text, best.finish_reason));
        winners.insert(winner);
    }
    assert!(winners.len() > 1);
}

#[test]
fn equal_candidates_leave_the_first_the_winner_and_greedy_ones_are_computed_once() {
    let expected = Expected::read("tiny-granite/expected.safetensors");
    let mut runtime = granite().start_with(256, 1.0);
    for (sampling, count) in [(Sampling::default().with_top_k(1), 4), (Sampling::greedy(), 1)] {
        let mut generation = best_of(4, expected.greedy.len());
        generation.sampling = sampling;
        let prompt = &expected.tokens[..Expected::PROMPT];
        let outcome = run(&mut runtime, prompt, Task::Generate(generation)).unwrap();
        assert_eq!((outcome.candidates.len(), outcome.winner), (count, Some(0)));
        assert!(outcome.candidates.iter().all(|own| own.tokens == expected.greedy));
    }
}

#[test]
fn each_candidate_is_its_seeds_plain_reply_whatever_the_budget_and_the_drafts() {
    let model = granite();
    // Each runs to the end of the context, and the least budget has the pages for only one.
    let mut generation = best_of(4, 1000);
    let mut roomy = model.start_with(96, 1.0);
    let expected = generate(&mut roomy, &generation);
    assert_eq!(expected.candidates[0].seed, generation.sampling.seed);
    for own in &expected.candidates {
        let mut plain = generation.clone();
        (plain.sampling.seed, plain.best_of) = (own.seed, None);
        let plain = generate(&mut roomy, &plain);
        assert_eq!((&own.tokens, &own.text), (&plain.tokens, &plain.text));
        assert_eq!((own.tokens.len(), own.finish_reason), (96 - 40, FinishReason::Length));
    }

    let mut least = model.start_with(96, 0.0);
    let steps = count_rows(&mut least);
    assert_eq!(generate(&mut least, &generation).candidates, expected.candidates);
    assert!(steps.lock().unwrap().len() > 96 - 40, "they cannot all have gone together");

    let drafting = model.workload(96).with_draft_model(model.workload(96));
    for (draft, share) in [(Draft::Lookup, 0.3), (Draft::Model, 0.0), (Draft::Model, 1.0)] {
        let config = model.config(&drafting, share);
        let mut runtime = model.try_start(Some(&model), config).unwrap();
        generation.draft = Some(draft);
        let outcome = generate(&mut runtime, &generation);
        assert_eq!(outcome.candidates, expected.candidates, "{draft:?} at {share}");
        // In a mixture, a row costs four replies more than a token that was looked up can give one.
        let is_drafted = outcome.usage.drafted_tokens > 0;
        assert!(is_drafted || draft == Draft::Lookup, "{draft:?} at {share}");
    }
}

#[test]
fn neighbouring_seeds_share_no_candidate_and_a_double_holds_each_seed() {
    let mut runtime = granite().start_with(256, 1.0);
    let mut seeds = HashSet::new();
    for seed in 0..8 {
        let mut generation = best_of(Generation::MAX_BEST_OF, 1);
        generation.sampling.seed = seed;
        seeds.extend(generate(&mut runtime, &generation).candidates.iter().map(|own| own.seed));
    }
    assert_eq!(seeds.len(), 8 * Generation::MAX_BEST_OF);
    assert!(seeds.iter().all(|&seed| seed < 1 << 53));
}

#[test]
fn a_cancel_ends_every_candidate_with_what_it_has() {
    let mut runtime = granite().start_with(256, 1.0);
    for (steps, lengths) in [(0, &[][..]), (3, &[3; 4])] {
        let (updates, cancel) = submit(&mut runtime, &prompt(), Task::Generate(best_of(4, 50)));
        (0..steps).for_each(|_| assert!(runtime.step()));
        assert!(updates.is_empty());
        cancel.cancel();
        assert!(!runtime.step());
        let outcome = Outcome::collect(&updates).unwrap();
        assert_eq!(outcome.reason, FinishReason::Cancelled);
        assert!(outcome.candidates.iter().map(|own| own.tokens.len()).eq(lengths.iter().copied()));
    }

    drop(submit(&mut runtime, &prompt(), Task::Generate(best_of(4, 50))));
    assert!(!(runtime.step() && runtime.step()), "nobody is listening");
}

#[test]
fn a_failed_step_fails_the_request_once_and_leaves_no_candidate_running() {
    let model = granite();
    let path = model.pack.path().unwrap();
    let whole = fs::read(path).unwrap();
    // Some candidates are waiting for memory, and so are not in the step that fails.
    let mut runtime = model.start_with(64, 0.0);
    let (updates, _) = submit(&mut runtime, &prompt(), Task::Generate(best_of(8, 20)));
    (0..12).for_each(|_| assert!(runtime.step()));
    fs::write(path, &whole[..4096]).unwrap();
    assert!(!runtime.step());
    assert!(matches!(Outcome::collect(&updates), Err(Error::Read { .. })));
    assert!(updates.is_empty() && updates.is_closed());

    fs::write(path, &whole).unwrap();
    assert_eq!(generate(&mut runtime, &best_of(2, 4)).candidates.len(), 2);
}

#[test]
fn a_conversation_keeps_the_winners_cache() {
    let mut runtime = granite().start_with(256, 1.0);
    for seed in 0..4 {
        let (owner, mut generation) = (Owner::default(), ragged());
        generation.sampling.seed = seed;
        let task = Task::Generate(generation);
        let (updates, _) = submit_as(&mut runtime, &prompt(), task, Priority::Normal, Some(&owner));
        while runtime.step() {}
        let tokens = [prompt(), Outcome::collect(&updates).unwrap().tokens].concat();
        run(&mut runtime, &[1, 2, 3], Task::Generate(greedy(1))).unwrap();
        assert_eq!(runtime.saved_kv(&owner).unwrap().tokens(), &tokens[..tokens.len() - 1]);
    }
}

#[test]
fn none_and_too_many_are_refused() {
    let mut runtime = granite().start_with(256, 1.0);
    for count in [0, Generation::MAX_BEST_OF + 1, usize::MAX] {
        let refused = run(&mut runtime, &prompt(), Task::Generate(best_of(count, 4)));
        assert!(matches!(refused, Err(Error::BestOf(own)) if own == count));
    }
}
