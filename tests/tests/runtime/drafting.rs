//! Drafts save passes, and leave the text as it was.

use std::time::Duration;

use ganglion_model::Quant;
use ganglion_runtime::{Draft, Error, Generation, Runtime, Task};
use ganglion_tests::{Expected, Model, greedy, run};
use ganglion_text::Sampling;

pub fn start(model: &Model, draft: &Model, share: f64) -> Runtime {
    let config = model.config(&model.workload(256).with_draft_model(draft.workload(256)), share);
    model.try_start(Some(draft), config).unwrap()
}

pub fn task(generation: &Generation, draft: Option<Draft>) -> Task {
    let mut generation = generation.clone();
    generation.draft = draft;
    Task::Generate(generation)
}

/// Every token that is drafted in sampled replies of `len` tokens to these `turns` is accepted.
pub fn assert_always_right(mut runtime: Runtime, turns: &[Vec<u32>], len: usize) {
    let mut generation = greedy(len);
    generation.sampling = Sampling::default().with_temperature(1.0).with_seed(3);
    for asked in turns {
        let usage = run(&mut runtime, asked, task(&generation, Some(Draft::Model))).unwrap().usage;
        assert!(usage.drafted_tokens > 0);
        assert_eq!(usage.accepted_tokens, usage.drafted_tokens);
    }
}

#[test]
fn the_text_is_the_same_at_any_temperature() {
    let model = Model::tiny("tiny-llama.gguf", None);
    let prompt = Expected::read("tiny-llama/expected.safetensors").tokens;
    // A rough copy that is often right, and a stranger that is not.
    let drafts = [Model::tiny("tiny-llama", Some(Quant::Q4_0)), Model::tiny("tiny-granite", None)];
    let (mut accepted, mut rejected) = (0, 0);
    for (temperature, share) in [(0.0, 0.0), (0.4, 1.0), (1.0, 0.5), (2.0, 0.0)] {
        let mut generation = greedy(200);
        generation.sampling = Sampling::default()
            .with_temperature(temperature)
            .with_repetition_penalty(1.1)
            .with_seed(7);
        let plain = run(&mut model.start_with(256, 1.0), &prompt, task(&generation, None)).unwrap();
        assert_eq!(plain.tokens.len(), 256 - prompt.len());
        for draft in &drafts {
            let mut runtime = start(&model, draft, share);
            for source in [Draft::Model, Draft::Lookup, Draft::Model] {
                let drafted = run(&mut runtime, &prompt, task(&generation, Some(source))).unwrap();
                assert_eq!(
                    (&drafted.tokens, &drafted.text),
                    (&plain.tokens, &plain.text),
                    "{source:?} at {temperature}"
                );
                accepted += drafted.usage.accepted_tokens;
                rejected += drafted.usage.drafted_tokens - drafted.usage.accepted_tokens;
            }
        }
    }
    assert!(accepted > 0 && rejected > 0, "{accepted} accepted and {rejected} rejected");
}

#[test]
fn nothing_is_looked_up_under_a_speed_limit() {
    let (model, mut generation) = (Model::tiny("tiny-llama", None), greedy(40));
    generation.bias.push((5, 100.0));
    let drafted = |interval| {
        let mut runtime = model.start_with(256, 1.0);
        runtime.set_token_interval(interval);
        let task = task(&generation, Some(Draft::Lookup));
        run(&mut runtime, &[5; 8], task).unwrap().usage.drafted_tokens
    };
    assert!(drafted(None) > 0);
    assert_eq!(drafted(Some(Duration::from_micros(1))), 0);
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_even_when_sampling() {
    let model = Model::tiny("tiny-granite", None);
    let mut generation = greedy(60);
    generation.sampling = Sampling::default().with_temperature(1.0).with_seed(3);
    let usage =
        run(&mut start(&model, &model, 0.0), &[4, 5, 6], task(&generation, Some(Draft::Model)))
            .unwrap()
            .usage;
    assert!(usage.drafted_tokens > 0);
    assert_eq!(usage.accepted_tokens, usage.drafted_tokens);
}

#[test]
fn a_stop_string_inside_a_run_of_right_guesses_ends_the_reply_there() {
    let model = Model::tiny("tiny-granite", None);
    let whole = run(&mut model.start_with(256, 1.0), &[4, 5, 6], task(&greedy(12), None)).unwrap();
    for (at, _) in whole.text.char_indices().skip(1) {
        let mut generation = greedy(12);
        generation.stops = vec![whole.text[at..].chars().take(2).collect()];
        let drafted =
            run(&mut start(&model, &model, 1.0), &[4, 5, 6], task(&generation, Some(Draft::Model)))
                .unwrap();
        assert_eq!(drafted.text, whole.text.split(&generation.stops[0]).next().unwrap());
    }
}

#[test]
fn drafting_without_having_planned_for_it_is_refused() {
    let mut runtime = Model::tiny("tiny-granite", None).start_with(64, 1.0);
    assert!(matches!(
        run(&mut runtime, &[1], task(&greedy(4), Some(Draft::Model))),
        Err(Error::NoDraft)
    ));
}
