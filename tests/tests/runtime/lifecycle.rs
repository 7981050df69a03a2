//! What a phone does to an engine: other budgets, suspension, a cap on speed, saving.

use std::{
    io,
    time::{Duration, Instant},
};

use ganglion_runtime::{Error, FinishReason, LoadWatcher, Owner, Priority, Runtime, Task};
use ganglion_tests::{Expected, Model, Outcome, greedy, run, submit, submit_as};

/// A tiny model, a prompt, and what `transformers` continues it with.
fn case(name: &str) -> (Model, Vec<u32>, Vec<u32>) {
    let Expected { tokens, greedy, .. } = Expected::read(&format!("{name}/expected.safetensors"));
    (Model::tiny(&format!("{name}.gguf"), None), tokens[..Expected::PROMPT].to_vec(), greedy)
}

#[test]
fn the_text_survives_any_change_of_budget_suspension_and_interruption() {
    for name in ["tiny-granite", "tiny-llama"] {
        let (model, prompt, expected) = case(name);
        let config = model.config(&model.workload(128), 1.0);
        let interrupt = config.interrupt.clone();
        let mut runtime = model.start(config);
        let (updates, _) = submit(&mut runtime, &prompt, Task::Generate(greedy(expected.len())));
        for round in 0.. {
            let before = updates.len();
            match round % 7 {
                1 | 3 | 5 => {
                    let share = [0.0, 1.0, 0.4][round % 7 / 2];
                    runtime.set_plan(model.config(&model.workload(128), share).plan);
                }
                2 => {
                    runtime.suspend();
                    assert!(runtime.step() && runtime.next_step().is_none());
                    runtime.resume();
                }
                4 => {
                    interrupt.raise();
                    assert!(runtime.step());
                }
                6 => {
                    let _hold = interrupt.hold();
                    assert!(runtime.step() && runtime.step());
                }
                _ => {}
            }
            assert_eq!(updates.len(), before);
            if !runtime.step() {
                break;
            }
        }
        let outcome = Outcome::collect(&updates).unwrap();
        assert_eq!(outcome.tokens, expected, "{name}");
        assert!(outcome.usage.lifetime.evictions > 0);
    }
}

#[test]
fn a_budget_with_a_shorter_context_ends_what_is_longer() {
    let (model, ..) = case("tiny-granite");
    let mut runtime = model.start_with(256, 1.0);
    let (reply, _) = submit(&mut runtime, &[7; 70], Task::Generate(greedy(50)));
    runtime.step();
    let (prompt, _) = submit(&mut runtime, &[8; 90], Task::Generate(greedy(50)));
    runtime.set_plan(model.config(&model.workload(64), 0.0).plan);
    let reply = Outcome::collect(&reply).unwrap();
    assert_eq!((reply.tokens.len(), reply.reason), (1, FinishReason::Length));
    let error = Outcome::collect(&prompt).unwrap_err();
    assert!(matches!(error, Error::PromptTooLong { tokens: 90, context: 64 }), "{error}");
}

#[test]
fn a_capped_reply_rests_until_its_next_token_is_due() {
    const HOUR: Duration = Duration::from_secs(3600);
    let (model, prompt, _) = case("tiny-granite");
    let mut runtime = model.start_with(128, 1.0);
    runtime.set_token_interval(Some(HOUR));
    let start = Instant::now();
    let (updates, _) = submit(&mut runtime, &prompt, Task::Generate(greedy(3)));
    (0..5).for_each(|_| assert!(runtime.step()));
    assert_eq!(updates.len(), 1);
    assert!((start + HOUR..Instant::now() + HOUR).contains(&runtime.next_step().unwrap()));

    // Another's first token does not put it back.
    let due = runtime.next_step();
    let _other = submit(&mut runtime, &[7], Task::Generate(greedy(1)));
    (0..2).for_each(|_| assert!(runtime.step()));
    assert_eq!(runtime.next_step(), due);
    runtime.set_token_interval(None);
    assert!(runtime.step() && !runtime.step());
}

#[test]
fn a_saved_cache_spares_another_runtime_the_prefill() {
    let (model, prompt, expected) = case("tiny-granite");
    let turn = |runtime: &mut Runtime, prompt: &[u32], tokens, owner| {
        let task = Task::Generate(greedy(tokens));
        let (updates, _) = submit_as(runtime, prompt, task, Priority::Normal, Some(owner));
        while runtime.step() {}
        Outcome::collect(&updates).unwrap()
    };
    let save = |runtime: &mut Runtime, owner| {
        let (saved, mut bytes) = (runtime.saved_kv(owner).unwrap(), Vec::new());
        saved.write_to(&mut bytes).unwrap();
        assert_eq!(saved.len_bytes(), bytes.len() as u64);
        (saved.tokens().to_vec(), bytes)
    };
    let (owner, stranger) = (Owner::default(), Owner::default());
    let mut first = model.start_with(128, 1.0);
    turn(&mut first, &prompt, 2, &owner);
    let (tokens, bytes) = save(&mut first, &owner);

    // Nothing of a conversation that it shared a page with is in the bytes.
    let mut shared = model.start_with(128, 1.0);
    turn(&mut shared, &[&prompt[..], &[9; 30]].concat(), 1, &stranger);
    turn(&mut shared, &prompt, 2, &owner);
    assert!(save(&mut shared, &owner) == (tokens.clone(), bytes.clone()));

    let mut second = model.start_with(64, 0.0);
    assert_eq!(second.kv_fingerprint(), first.kv_fingerprint());
    assert_ne!(case("tiny-llama").0.start_with(64, 0.0).kv_fingerprint(), first.kv_fingerprint());
    let refuse = |_: &mut &[u8]| Err(io::ErrorKind::InvalidData.into());
    second.restore_kv(&owner, tokens.clone(), &mut &bytes[..], refuse).unwrap_err();
    assert!(second.saved_kv(&owner).is_none());
    assert!(!second.restore_kv(&owner, vec![7; 65], &mut io::empty(), |_| Ok(())).unwrap());
    assert!(second.restore_kv(&owner, tokens.clone(), &mut &bytes[..], |_| Ok(())).unwrap());
    let next = turn(&mut second, &[&prompt, &expected[..2]].concat(), expected.len() - 2, &owner);
    assert_eq!((&next.tokens[..], next.usage.reused_tokens), (&expected[2..], tokens.len()));
}

#[test]
fn a_load_can_be_called_off() {
    let (model, prompt, expected) = case("tiny-granite");
    let load = |watcher| {
        let mut config = model.config(&model.workload(64), 1.0);
        config.on_load = Some(watcher);
        model.try_start(None, config)
    };
    assert!(matches!(load(LoadWatcher::new(|done, all| done < all / 2)), Err(Error::Cancelled)));
    let mut runtime = load(LoadWatcher::new(|done, all| done <= all)).unwrap();
    assert_eq!(
        run(&mut runtime, &prompt, Task::Generate(greedy(1))).unwrap().tokens,
        expected[..1]
    );
}

#[test]
fn a_lower_budget_takes_idle_conversations_before_it_starves_the_cache() {
    let (model, ..) = case("tiny-granite");
    let (mut runtime, owners) = (model.start_with(128, 1.0), [(); 2].map(|()| Owner::default()));
    for (owner, token) in owners.iter().zip(7..) {
        let task = Task::Generate(greedy(1));
        let _updates = submit_as(&mut runtime, &[token; 60], task, Priority::Normal, Some(owner));
        (0..2).for_each(|_| _ = runtime.step());
    }
    // Both would just fit, beside a cache of one slot.
    runtime.set_plan(model.config(&model.workload(128), 0.0).plan);
    assert_eq!(owners.each_ref().map(|owner| runtime.saved_kv(owner).is_some()), [false, true]);
}
