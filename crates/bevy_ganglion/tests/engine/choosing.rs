use bevy_ganglion::{ErrorKind, Quant, prelude::*};

use crate::support::*;

/// The probability of `token` after the reference's first `len` tokens, by `transformers`' logits.
fn probability(expected: &Expected, len: usize, token: u32) -> f64 {
    let vocab = expected.logits.len() / expected.tokens.len();
    let weights =
        expected.logits[(len - 1) * vocab..][..vocab].iter().map(|&it| f64::from(it).exp());
    weights.clone().nth(token as usize).unwrap() / weights.sum::<f64>()
}

#[test]
fn options_have_the_probabilities_that_transformers_gives_them() {
    let expected = Expected::of("tiny-llama");
    let engine = Cache::new().builder("tiny-llama").quant(Quant::F16).build().unwrap();
    let tokenizer = engine.tokenizer();
    // Two of the reference's own tokens that are spelt again the same way, and so have its logits.
    let pair = |at: usize| &expected.tokens[at..at + 2];
    let is_text = |&at: &usize| tokenizer.encode(&tokenizer.decode(pair(at))).unwrap() == pair(at);
    let at = (20..140).find(is_text).unwrap();
    let &[first, second] = pair(at) else { unreachable!() };
    let other = tokenizer.encode("#").unwrap()[0];
    let options = [&[other], &[first][..], pair(at)].map(|tokens| tokenizer.decode(tokens));

    let both = probability(&expected, at, first) * probability(&expected, at + 1, second);
    let weights =
        [probability(&expected, at, other), probability(&expected, at, first) - both, both];
    let choice = engine.choose(Request::tokens(&expected.tokens[..at]), &options).unwrap();
    for (found, weight) in choice.probabilities.iter().zip(weights) {
        let wanted = weight / weights.iter().sum::<f64>();
        assert!((found / wanted - 1.0).abs() < 0.02, "{found} for {wanted}");
    }
    assert!(weights.iter().all(|&weight| weight <= weights[choice.index]));
}

#[test]
fn a_choice_is_the_same_among_many_options_and_from_a_reused_prompt() {
    let cache = Cache::new();
    for model in ["tiny-granite.gguf", "families/qwen35.gguf"] {
        let (engine, mut conversation) = (cache.builder(model).build().unwrap(), character(1));
        let options: Vec<_> = (10..50).map(|number| format!("Room {number}")).collect();
        say(&engine, &mut conversation, "Hello");
        conversation.push(Turn::user("Which room is free?"));
        let all = engine.choose(&conversation, &options).unwrap().probabilities;
        let fresh = cache.builder(model).build().unwrap();
        let two = fresh.choose(&conversation, &[&options[3], &options[37]]).unwrap().probabilities;
        assert!((all[3] / all[37] / (two[0] / two[1]) - 1.0).abs() < 1e-9, "{model}");
        assert!((all.iter().sum::<f64>() - 1.0).abs() < 1e-9);
    }
}

#[test]
fn options_that_leave_nothing_to_choose_are_refused() {
    let engine = Cache::new().builder("tiny-granite.gguf").build().unwrap();
    for options in [&[][..], &["Yes", ""], &["Yes", "No", "Yes"]] {
        assert_eq!(engine.choose("Well?", options).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_variable_cannot_make_the_model_think_before_a_choice() {
    let cache = Cache::new();
    let template = "{{ messages[0].content }}{% if enable_thinking %}Hmm.{% endif %}";
    let engine = cache.with_template(Some(template)).build().unwrap();
    let plain = Conversation::new([Turn::user("Well?")]);
    let thinking = plain.clone().with_variable("enable_thinking", true);
    assert_eq!(
        engine.choose(&thinking, &["a", "b"]).unwrap(),
        engine.choose(&plain, &["a", "b"]).unwrap()
    );
}
