//! When a model's head or its assistant drafts, and when that is refused.

use bevy_ganglion::{Bytes, Engine, EngineBuilder, ErrorKind, Request, Routing, Sampling};

use crate::support::{Cache, Expected, asset};

/// How many tokens are drafted in a reply where a lookup finds nothing, since no token comes twice.
fn drafted(engine: &Engine) -> usize {
    let request = Request::raw("a").sampling(Sampling::greedy().with_repetition_penalty(1000.0));
    engine.ask(request.max_tokens(60).ignore_end(true)).unwrap().usage.drafted_tokens()
}

fn refusal(builder: EngineBuilder) -> String {
    let error = builder.prepare().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    error.to_string()
}

#[test]
fn a_head_drafts_by_default_from_any_form_of_the_model() {
    let cache = Cache::new();
    for name in ["qwen35", "glm4moelite", "qwen4exp"] {
        let builder = || cache.builder(&format!("families/{name}.gguf"));
        // In place, while it is converted, and from its pack.
        for builder in [builder(), builder().in_place(false), builder()] {
            let engine = builder.build().unwrap();
            assert!(drafted(&engine) > 0, "{name}");
            Expected::of(&format!("families/{name}")).assert_reply_of(&engine);
        }
        assert_eq!(drafted(&builder().draft_by_lookup().build().unwrap()), 0);
    }
}

#[test]
fn a_plan_and_the_least_budget_are_for_the_model_without_its_head() {
    let cache = Cache::new();
    let builder = || cache.builder("families/glm4moelite.gguf").memory(Bytes::mib(64));
    let info = builder().inspect().unwrap();
    assert_eq!(info.layers, 2);
    let plan = builder().prepare().unwrap().plan().unwrap().plan;
    for builder in [builder().memory(info.memory.least), builder().plan(plan)] {
        Expected::of("families/glm4moelite").assert_reply_of(&builder.build().unwrap());
    }
}

#[test]
fn an_assistant_drafts_for_its_own_model_alone() {
    let (cache, assistant) = (Cache::new(), "families/gemma4-assistant.gguf");
    let assisted = |model| cache.builder(model).draft_model(asset(assistant));
    let engine = assisted("families/gemma4.gguf").build().unwrap();
    assert!(drafted(&engine) > 0);
    Expected::of("families/gemma4").assert_reply_of(&engine);

    assert!(refusal(assisted("families/gemma3.gguf")).contains("the assistant of another model"));
    assert!(refusal(cache.builder(assistant)).contains("only drafts for another model"));
}

#[test]
fn a_head_that_is_asked_for_and_cannot_draft_is_refused() {
    let cache = Cache::new();
    assert!(refusal(cache.builder("families/qwen3.gguf").draft_by_head()).contains("has none"));
    let sticky = cache.builder("families/glm4moe.gguf").routing(Routing::STICKY);
    assert!(refusal(sticky.draft_by_head()).contains("sticky routing"));
}
