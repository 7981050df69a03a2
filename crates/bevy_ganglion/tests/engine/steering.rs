//! Grammars, biases and log-probabilities, as a program asks for them.

use bevy_ganglion::{ErrorKind, prelude::*};

use crate::support::{Cache, Expected};

#[test]
fn log_probabilities_are_those_of_transformers_whatever_steers_the_choice() {
    let engine = Cache::new().builder("tiny-llama").quant("f32".parse().unwrap()).build().unwrap();
    let Expected { tokens, logits, .. } = Expected::of("tiny-llama");
    let row = logits.chunks(logits.len() / tokens.len()).nth(15).unwrap();
    let log_mass = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let mut likeliest: Vec<_> = (0..engine.tokenizer().vocab_len()).collect();
    likeliest.sort_by(|&a, &b| row[b].total_cmp(&row[a]));

    let request = Request::tokens(&tokens[..16]).max_tokens(1).logit_bias(40, 100.0).logprobs(3);
    let piece = engine.generate(request).unwrap().next().unwrap().unwrap();
    assert_eq!(piece.token(), Some(40));
    assert_eq!(engine.tokenizer().token_bytes(40), piece.text().as_bytes());
    let logprobs = piece.logprobs().unwrap();
    assert!(logprobs.top.iter().map(|it| it.0 as usize).eq(likeliest[..3].iter().copied()));
    for &(token, log) in logprobs.top.iter().chain([&(40, logprobs.chosen)]) {
        assert!((log - (row[token as usize] - log_mass)).abs() < 0.02, "{token}: {log}");
    }
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let engine = Cache::new().builder("tiny-llama").build().unwrap();
    let (ask, sampling) = (|| Request::user("Hello"), Sampling::default());
    let cases = [
        (ask().logprobs(21), "logprobs is 21"),
        (ask().logit_bias(1, f32::NAN), "logit_bias is NaN"),
        (ask().logit_bias(323, 1.0), "token 323"),
        (ask().sampling(sampling.with_presence_penalty(2.5)), "presence_penalty is 2.5"),
        (ask().sampling(sampling.with_frequency_penalty(-3.0)), "frequency_penalty is -3"),
        #[cfg(feature = "grammar")]
        (ask().grammar(Grammar::lark("start: <think>").unwrap()), "no token <think>"),
    ];
    for (request, cause) in cases {
        for error in [engine.check(&request).unwrap_err(), engine.generate(request).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
fn a_conversation_keeps_its_grammar_through_a_save() {
    let (cache, answer) = (Cache::new(), Grammar::regex("yes|no").unwrap());
    let (path, grammar) = (cache.path("oracle.chat"), answer.within("start: \" \" @answer"));
    let oracle = Conversation::new([Turn::user("Will it rain?")]).with_grammar(grammar.unwrap());
    oracle.clone().write(&path).unwrap();
    assert_eq!(std::fs::read(&path).unwrap()[8], 3);

    let engine = cache.builder("tiny-llama").build().unwrap();
    let reply = engine.reply(&Conversation::read(&path).unwrap());
    if cfg!(feature = "grammar") {
        let reply = reply.unwrap().finish().unwrap();
        assert!([" yes", " no"].contains(&&*reply.text), "{}", reply.text);
        assert_eq!(reply.finish_reason, FinishReason::Stop);
    } else {
        assert_eq!(reply.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[cfg(feature = "grammar")]
#[test]
fn a_grammar_is_compiled_only_in_memory_that_the_budget_has() {
    let cache = Cache::new();
    let words = Vec::from_iter((0..15_000).map(|number| format!("word {number}")));
    let grammar = Grammar::json_schema(&serde_json::json!({"enum": words})).unwrap();
    let request = Request::user("A word?").grammar(grammar);
    let builder = || cache.builder("tiny-llama").context(512);
    let refusal = builder().memory(Bytes(1)).build().unwrap_err();
    let ErrorKind::BudgetTooSmall { least, .. } = refusal.kind() else { panic!("{refusal}") };

    let builders = [
        (builder().memory(least), false),
        (builder().memory(Bytes(least.0 + (64 << 20))), true),
        (builder().compiler_memory(Bytes::mib(2)), false),
        (builder().memory(Bytes::mib(128)).compiler_memory(Bytes::mib(64)), true),
    ];
    for (builder, has_room) in builders {
        let engine = builder.build().unwrap();
        match engine.generate(request.clone()).and_then(|reply| reply.finish()) {
            Ok(reply) => assert!(has_room && reply.text.starts_with("\"word "), "{}", reply.text),
            Err(error) => assert!(!has_room && error.to_string().contains("to compile"), "{error}"),
        }
    }
}
