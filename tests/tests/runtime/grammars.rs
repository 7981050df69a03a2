//! A grammar holds however a reply is scheduled, and is paid for out of the pool.

use ganglion_model::Quant;
use ganglion_runtime::{Draft, Error, FinishReason, Generation, Priority, Task};
use ganglion_tests::{Model, Outcome, greedy, run, submit, submit_as};
use ganglion_text::{Grammar, GrammarError, Matcher, Sampling, TokenIndex};
use serde_json::json;

use crate::drafting::{start, task};

const PROMPT: [u32; 3] = [4, 5, 6];

/// Three words of two to twelve characters.
fn words(model: &Model, seed: u64) -> Generation {
    let word = json!({"type": "string", "minLength": 2, "maxLength": 12});
    let schema = json!({"type": "array", "items": word, "minItems": 3, "maxItems": 3});
    let matcher = Matcher::new(&Grammar::json_schema(&schema).unwrap(), &model.text).unwrap();
    let mut generation = Generation::default();
    generation.sampling = Sampling::default().with_frequency_penalty(0.5).with_seed(seed);
    generation.matcher = Some(Box::new(matcher));
    generation
}

fn assert_words(text: &str, reason: FinishReason) {
    let words: [String; 3] = serde_json::from_str(text).unwrap();
    assert!(words.iter().all(|word| (2..=12).contains(&word.chars().count())), "{text}");
    assert_eq!(reason, FinishReason::Stop);
}

#[test]
fn a_reply_is_the_same_alone_drafted_and_as_a_candidate() {
    let model = Model::tiny("tiny-llama", None);
    let mut runtime = start(&model, &Model::tiny("tiny-llama", Some(Quant::Q4_0)), 1.0);
    let mut contest = words(&model, 1);
    contest.best_of = Some(4);
    let candidates = run(&mut runtime, &PROMPT, task(&contest, None)).unwrap().candidates;
    assert!(candidates.len() == 4 && candidates[0].text != candidates[1].text);

    let (mut drafted, mut accepted) = (0, 0);
    for candidate in candidates {
        assert_words(&candidate.text, candidate.finish_reason);
        for draft in [None, Some(Draft::Model), Some(Draft::Lookup)] {
            let reply = run(&mut runtime, &PROMPT, task(&words(&model, candidate.seed), draft));
            let Outcome { tokens, usage, .. } = reply.unwrap();
            assert_eq!(tokens, candidate.tokens, "{draft:?}");
            drafted += usage.drafted_tokens;
            accepted += usage.accepted_tokens;
        }
    }
    assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted}");
}

#[test]
fn a_token_that_the_grammar_rules_out_is_never_looked_up() {
    let model = Model::tiny("tiny-llama", None);
    // The prompt suggests the wrong digit after each, and there is one way to spell the reply.
    let prompt = model.text.encode_raw(&"9876543210".repeat(4)).unwrap();
    let grammar = Grammar::regex("(9876012345){4}").unwrap();
    let mut generation = Generation::default();
    generation.matcher = Some(Box::new(Matcher::new(&grammar, &model.text).unwrap()));
    let task = task(&generation, Some(Draft::Lookup));
    let Outcome { text, usage, .. } = run(&mut model.start_with(256, 1.0), &prompt, task).unwrap();
    assert_eq!(text, "9876012345".repeat(4));
    assert!(usage.accepted_tokens > 0);
    // A draft of the reply's last token saves no pass, and so does not count as accepted.
    assert!(usage.drafted_tokens <= usage.accepted_tokens + 1, "{usage:?}");
}

#[test]
fn a_batch_goes_on_to_the_same_text_after_a_suspension() {
    let model = Model::tiny("tiny-granite", None);
    let mut runtime = model.start_with(256, 1.0);
    let tasks = || (0..3).map(|seed| Task::Generate(words(&model, seed)));
    let alone: Vec<_> = tasks().map(|task| run(&mut runtime, &PROMPT, task).unwrap()).collect();
    let together: Vec<_> = tasks().map(|task| submit(&mut runtime, &PROMPT, task).0).collect();
    (0..5).for_each(|_| assert!(runtime.step()));
    runtime.suspend();
    runtime.resume();
    while runtime.step() {}
    for (updates, alone) in together.iter().zip(alone) {
        assert_words(&alone.text, alone.reason);
        assert_eq!(Outcome::collect(updates).unwrap().tokens, alone.tokens);
    }
}

#[test]
fn a_reply_that_loses_its_kv_cache_keeps_its_place_in_the_grammar() {
    let model = Model::tiny("tiny-granite", None);
    let (prompt, generation) = ([7; 200], words(&model, 0));
    let alone = run(&mut model.start_with(256, 1.0), &prompt, task(&generation, None)).unwrap();
    assert_words(&alone.text, alone.reason);

    // Room for one full context, the index, and the matcher at its largest with 256 KiB to grow.
    let (index, mut matcher) = (TokenIndex::new(&model.text), generation.matcher.clone().unwrap());
    for &token in &alone.tokens {
        matcher.allowed(&index, true).unwrap();
        matcher.advance(&model.text, token).unwrap();
    }
    let mut config = model.config(&model.workload(256), 0.0);
    config.plan.pool += index.heap_bytes() + matcher.heap_bytes() + (256 << 10);
    let mut runtime = model.start(config);

    let (updates, _) = submit(&mut runtime, &prompt, task(&generation, None));
    while updates.len() + 8 < alone.tokens.len() {
        assert!(runtime.step());
    }
    let urgent = Task::Generate(greedy(50));
    let (urgent, _) = submit_as(&mut runtime, &[8; 200], urgent, Priority::High, None);
    while urgent.len() < 50 {
        assert!(runtime.step());
    }
    assert!(updates.len() < alone.tokens.len(), "it kept its turn in every fourth step");
    while runtime.step() {}
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, alone.tokens);
}

#[test]
fn a_pool_with_no_room_fails_the_grammar_and_no_other_request() {
    let model = Model::tiny("tiny-granite", None);
    let mut runtime = model.start_with(64, 0.0);
    let (refused, _) = submit(&mut runtime, &PROMPT, Task::Generate(words(&model, 0)));
    assert_eq!(run(&mut runtime, &PROMPT, Task::Generate(greedy(61))).unwrap().tokens.len(), 61);
    let Err(Error::NoRoomForGrammar { short }) = Outcome::collect(&refused) else {
        panic!("there was room")
    };

    let mut config = model.config(&model.workload(64), 0.0);
    config.plan.pool += short.to_usize();
    run(&mut model.start(config), &PROMPT, Task::Generate(words(&model, 0))).unwrap();
}

/// One digit, under a rule that only the validator knows.
fn digit_except(model: &Model, excluded: &[u8], seed: u64) -> Generation {
    let schema = json!({"type": "integer", "minimum": 1, "maximum": 9, "not": {"enum": excluded}});
    let matcher = Matcher::new(&Grammar::json_schema(&schema).unwrap(), &model.text).unwrap();
    let mut generation = Generation::default();
    generation.sampling = Sampling::default().with_temperature(2.0).with_seed(seed);
    generation.matcher = Some(Box::new(matcher));
    generation
}

#[test]
fn a_candidate_that_breaks_the_schema_drops_out_and_the_last_fails_the_request() {
    let model = Model::tiny("tiny-granite", None);
    let mut runtime = model.start_with(256, 1.0);
    let mut best_of_eight = |excluded: &[u8]| {
        let mut contest = digit_except(&model, excluded, 1);
        contest.best_of = Some(8);
        run(&mut runtime, &PROMPT, task(&contest, None))
    };
    let free = best_of_eight(&[0]).unwrap();
    let others: Vec<_> = free.candidates.iter().filter(|it| it.text != free.text).collect();
    let likeliest =
        others.iter().max_by(|a, b| a.mean_log_probability.total_cmp(&b.mean_log_probability));

    let held = best_of_eight(&[free.text.trim().parse().unwrap()]).unwrap();
    assert_eq!(held.text, likeliest.unwrap().text);
    assert!(held.candidates.iter().map(|it| it.seed).eq(others.iter().map(|it| it.seed)));
    let error = best_of_eight(&[1, 2, 3, 4, 5, 6, 7, 8, 9]).map(|it| it.text).unwrap_err();
    assert!(matches!(error, Error::Grammar(GrammarError::Broken(_))), "{error}");
}

#[test]
fn the_compiler_is_lent_no_more_than_the_pool_can_spare_and_a_reply_goes_on() {
    let model = Model::tiny("tiny-granite", None);
    let alone = run(&mut model.start_with(64, 0.0), &PROMPT, Task::Generate(greedy(40))).unwrap();
    let mut config = model.config(&model.workload(64), 0.0);
    config.plan.pool += 5 << 20;
    let mut runtime = model.start(config);
    let (updates, _) = submit(&mut runtime, &PROMPT, Task::Generate(greedy(40)));
    (0..5).for_each(|_| assert!(runtime.step()));

    let mut lent = Vec::new();
    let outcome = runtime.lend_to_compiler(|allowed| {
        lent.push(allowed >> 20);
        Err::<(), _>(GrammarError::NoRoom { allowed })
    });
    assert!(outcome.is_err() && lent == [2, 4, 5], "{lent:?}");
    while runtime.step() {}
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, alone.tokens);
}
