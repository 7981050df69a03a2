use bevy_ganglion::{ErrorKind, Reply, prelude::*};

use crate::support::{CRAWL, Cache, Expected};

/// An engine that rests after the first token of `expected`'s reply.
fn in_mid_reply(cache: &Cache, expected: &Expected) -> (Engine, Reply) {
    let engine = cache.builder("tiny-granite.gguf").speed_limit(CRAWL).build().unwrap();
    let mut reply = engine.generate(expected.request()).unwrap();
    reply.next().unwrap().unwrap();
    (engine, reply)
}

fn least_memory(engine: &Engine) -> Bytes {
    match engine.set_memory(Bytes(1)).unwrap_err().kind() {
        ErrorKind::BudgetTooSmall { least, .. } => least,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_budget_can_fall_and_rise_in_mid_reply() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let (engine, mut reply) = in_mid_reply(&cache, &expected);
    let least = least_memory(&engine);
    engine.set_memory(Bytes(least.0 - 1)).unwrap_err();
    assert_eq!(engine.memory(), Bytes::mib(64));

    engine.set_memory(least).unwrap();
    assert_eq!(engine.memory(), least);
    engine.set_speed_limit(Some(CRAWL)).unwrap();
    reply.next().unwrap().unwrap();
    engine.set_memory(Bytes::mib(100)).unwrap();
    engine.set_speed_limit(None).unwrap();
    assert_eq!(reply.finish().unwrap().tokens, expected.greedy);
}

#[test]
fn a_context_that_was_asked_for_shrinks_with_the_budget_and_comes_back() {
    let cache = Cache::new();
    // A draft model doubles the KV cache, so that 500 tokens of it are over a mebibyte.
    let builder = cache.builder("tiny-llama.gguf").draft_model(crate::support::asset("tiny-llama"));
    let engine = builder.context(1020).build().unwrap();
    engine.set_memory(least_memory(&engine)).unwrap();
    let context = engine.context();
    assert!((512..1020).contains(&context), "{context}");
    let long = Request::tokens(vec![5; context]);
    assert!(matches!(engine.check(&long).unwrap_err().kind(), ErrorKind::PromptTooLong { .. }));
    Expected::of("tiny-llama").assert_reply_of(&engine);

    engine.set_memory(Bytes::mib(60)).unwrap();
    assert_eq!((engine.context(), engine.check(&long).unwrap()), (1020, context));
}

#[test]
fn a_suspended_reply_goes_on_to_the_same_text() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let (mut engine, reply) = in_mid_reply(&cache, &expected);
    engine.suspend().unwrap();
    engine.set_speed_limit(None).unwrap();
    assert_eq!(engine.score(&[1, 2], 0).unwrap_err().kind(), ErrorKind::InvalidInput);
    engine.resume().unwrap();
    assert_eq!(reply.finish().unwrap().tokens, expected.greedy);
}

#[test]
fn cancelling_wakes_an_engine_that_rests_or_is_suspended() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    for suspends in [false, true] {
        let (engine, reply) = in_mid_reply(&cache, &expected);
        if suspends {
            engine.suspend().unwrap();
            engine.set_speed_limit(None).unwrap();
        }
        reply.canceller().cancel();
        let completion = reply.finish().unwrap();
        assert_eq!(completion.finish_reason, FinishReason::Cancelled);
        assert_eq!(completion.tokens, expected.greedy[..1]);
    }
}

#[test]
fn dropping_a_suspended_engine_cancels_its_replies() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let (engine, reply) = in_mid_reply(&cache, &expected);
    engine.suspend().unwrap();
    drop(engine);
    assert_eq!(reply.finish().unwrap().finish_reason, FinishReason::Cancelled);
}

#[test]
fn a_speed_limit_out_of_range_is_refused_before_conversion() {
    let cache = Cache::new();
    for limit in [0.0, -1.0, f32::NAN, f32::MIN_POSITIVE] {
        let error = cache.builder("tiny-llama").speed_limit(limit).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
    assert!(cache.is_empty());
}
