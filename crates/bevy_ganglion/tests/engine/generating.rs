use std::thread;

use bevy_ganglion::{ErrorKind, Message, Quant, prelude::*};

use crate::support::{CRAWL, Cache, Expected, asset};

/// A reply that would go on to the end of the context.
fn endless() -> Request {
    Request::raw("Once").ignore_end(true)
}

#[test]
fn greedy_replies_are_those_of_transformers() {
    let cache = Cache::new();
    for model in ["tiny-llama", "tiny-granite"] {
        let expected = Expected::of(model);
        expected.assert_reply_of(&cache.builder(model).quant(Quant::F32).build().unwrap());
        expected.assert_reply_of(&cache.builder(&format!("{model}.gguf")).build().unwrap());
    }
}

#[test]
fn drafts_do_not_change_the_reply() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let builder = || cache.builder("tiny-granite.gguf");
    expected.assert_reply_of(&builder().draft_by_lookup().build().unwrap());
    expected.assert_reply_of(&builder().draft_model(asset("tiny-llama")).build().unwrap());
}

#[test]
fn the_pieces_join_to_the_decoding_of_the_tokens() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let engine = cache.builder("tiny-llama.gguf").build().unwrap();
    let mut reply = engine.generate(expected.request()).unwrap();
    let text: String = reply.by_ref().map(|piece| piece.unwrap().text().to_owned()).collect();
    assert_eq!(text, engine.tokenizer().decode(&expected.greedy));

    let completion = reply.finish().unwrap();
    assert_eq!((completion.text, completion.finish_reason), (text, FinishReason::Length));
    assert_eq!((completion.usage.prompt_tokens(), completion.usage.generated_tokens()), (16, 24));
}

#[test]
fn scores_are_the_logits_of_transformers() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let mut engine = cache.builder("tiny-granite.gguf").build().unwrap();
    let rows: Vec<_> =
        expected.logits.chunks(expected.logits.len() / expected.tokens.len()).collect();
    let mut positions = Vec::new();
    for logits in engine.score(&expected.tokens[..20], 17).unwrap().map(Result::unwrap) {
        let errors = logits.values().iter().zip(rows[logits.position()]).map(|(a, b)| a - b);
        assert!(errors.map(f32::abs).fold(0.0, f32::max) < 0.05);
        positions.push(logits.position());
    }
    assert_eq!(positions, [17, 18, 19]);
}

#[test]
fn scores_that_are_abandoned_do_not_hold_up_the_engine() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let mut engine = cache.builder("tiny-llama.gguf").build().unwrap();
    engine.score(&expected.tokens, 0).unwrap().next().unwrap().unwrap();
    expected.assert_reply_of(&engine);
}

#[test]
fn a_conversation_reuses_its_earlier_turns() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-llama.gguf").build().unwrap();
    let mut chat = Chat::new([Message::user("Hello")]);
    let usage = |chat: &Chat| {
        engine.generate(Request::chat(chat.clone()).max_tokens(1)).unwrap().finish().unwrap().usage
    };
    let first = usage(&chat);
    chat.messages.extend([Message::assistant("Yes?"), Message::user("Goodbye")]);
    assert_eq!((first.reused_tokens(), usage(&chat).reused_tokens()), (0, first.prompt_tokens()));
}

#[test]
fn another_thread_can_cancel_a_reply() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let engine = cache.builder("tiny-llama.gguf").speed_limit(CRAWL).build().unwrap();
    let reply = engine.generate(endless()).unwrap();
    let cancel = reply.canceller();
    thread::spawn(move || cancel.cancel()).join().unwrap();
    engine.set_speed_limit(None).unwrap();
    assert_eq!(reply.finish().unwrap().finish_reason, FinishReason::Cancelled);
    expected.assert_reply_of(&engine);
}

#[test]
fn dropping_the_engine_cancels_its_replies() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-llama.gguf").speed_limit(CRAWL).build().unwrap();
    let reply = engine.generate(endless()).unwrap();
    drop(engine);
    assert_eq!(reply.finish().unwrap().finish_reason, FinishReason::Cancelled);
}

#[test]
fn threads_that_share_an_engine_get_the_replies_that_they_would_alone() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let engine = cache.builder("tiny-granite.gguf").build().unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| expected.assert_reply_of(&engine));
        }
    });
}

#[test]
fn a_request_that_cannot_run_is_refused_and_the_next_one_works() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-llama.gguf").context(40).build().unwrap();
    let kind =
        |request| engine.generate(request).and_then(|reply| reply.finish()).unwrap_err().kind();
    for len in [40, 41] {
        let too_long = kind(Request::tokens(vec![5; len]));
        assert!(
            matches!(too_long, ErrorKind::PromptTooLong { tokens, context: 40, .. } if tokens == len)
        );
    }
    assert_eq!(kind(Request::tokens([])), ErrorKind::InvalidInput);
    assert_eq!(kind(Request::tokens([330])), ErrorKind::InvalidInput);
    assert_eq!(
        kind(endless().sampling(Sampling::default().with_top_p(2.0))),
        ErrorKind::InvalidInput
    );
    Expected::of("tiny-llama").assert_reply_of(&engine);
}

#[test]
fn the_best_of_one_streams_the_plain_reply_and_the_best_of_more_comes_whole() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-granite").build().unwrap();
    let request = Request::raw("Once upon").max_tokens(12).ignore_end(true);
    let read = |request: Request| {
        let mut reply = engine.generate(request).unwrap();
        let pieces = reply.by_ref().map(Result::unwrap);
        let pieces: Vec<_> = pieces.map(|piece| (piece.text().to_owned(), piece.token())).collect();
        (pieces, reply.finish().unwrap())
    };
    let ((pieces, plain), (streamed, one)) =
        (read(request.clone()), read(request.clone().best_of(1)));
    assert_eq!((streamed, &one.text, &one.tokens), (pieces, &plain.text, &plain.tokens));

    let (pieces, best) = read(request.clone().best_of(3));
    let winner = &best.candidates[best.winner.unwrap()];
    assert_eq!((pieces, &best.tokens), (vec![(winner.text.clone(), None)], &winner.tokens));
    assert_eq!(best.candidates[..1], one.candidates);
    assert_eq!(engine.check(&request.best_of(0)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_huge_prompt_is_refused_by_its_bytes_wherever_in_the_request_they_are() {
    let prepared = Cache::new().builder("tiny-llama").context(64).prepare().unwrap();
    let (huge, hello) = ("a".repeat(2 << 20), || Conversation::new([Turn::user("Hello")]));
    for request in [
        Request::raw(&huge),
        Request::user(&huge),
        Request::chat(Chat::new(vec![Turn::user(""); 20_000])),
        Request::conversation(&Conversation::new([Turn::system(&huge), Turn::user("Hello")])),
        Request::conversation(&hello().with_tool(serde_json::json!({"description": [huge]}))),
        Request::conversation(&hello().with_variable("documents", &*huge)),
    ] {
        let error = prepared.check(&request).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PromptTooLong { context: 64, .. }), "{error}");
        assert!(error.to_string().contains("a context of 64 tokens is 1048576"), "{error}");
    }
}

/// With `top_k` 1, `transformers` gives the greedy reply whatever the seed.
#[test]
fn a_models_own_sampling_is_the_default_and_chosen_or_saved_settings_win() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let builder = cache.with_template(None).quant(bevy_ganglion::Quant::F32);
    let config = r#"{"do_sample": true, "temperature": 5, "top_k": 1}"#;
    std::fs::write(cache.path("model/generation_config.json"), config).unwrap();
    let engine = builder.build().unwrap();
    let is_greedy = |sampling| {
        let reply = engine.generate(expected.request().sampling(sampling)).unwrap();
        reply.finish().unwrap().tokens == expected.greedy
    };
    let saved = |sampling| {
        Conversation::default().with_sampling(sampling).write(cache.path("saved")).unwrap();
        Conversation::read(cache.path("saved")).unwrap().sampling
    };
    let seeded = Sampling::default().with_seed(3);
    let mut assigned = seeded;
    assigned.top_k = 0;
    assert!(is_greedy(seeded) && is_greedy(saved(seeded)));
    // 40 is also the engine's own default.
    for chosen in [seeded.with_top_k(40), assigned] {
        assert!(!is_greedy(chosen) && !is_greedy(saved(chosen)));
    }
    let old = Conversation::read(asset("formats/version-3.chat")).unwrap().sampling;
    assert_eq!(old.or(engine.tokenizer().sampling()), old);
}
