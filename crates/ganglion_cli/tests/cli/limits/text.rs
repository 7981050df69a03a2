//! Tokenizers and prompts.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, len};

#[test]
fn a_tokenizer() {
    let split = |pattern: String| json!({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}});
    let wrapping = json!({
        "type": "TemplateProcessing",
        "single": vec![json!({"SpecialToken": {"id": "s"}}); 9999],
        "special_tokens": {"s": {"ids": vec![0; 9999]}},
    });
    let letters = vec![split(r"\p{L}".repeat(200)); 999];
    let sandbox = Sandbox::new();
    let sound = fs::read(sandbox.path("llama/tokenizer.json")).unwrap();
    for (key, value, words) in [
        ("added_tokens", json!([{"id": 400, "content": "a".repeat(2049)}]), "at most 2048"),
        (
            "added_tokens",
            json!([{"id": 2_097_152, "content": "a", "_": "a".repeat(1 << 21)}]),
            "at most 2097152",
        ),
        (
            "normalizer",
            json!({"type": "Sequence", "normalizers": vec![json!({"type": "NFC"}); 33]}),
            "32 steps",
        ),
        ("normalizer", json!({"type": "Prepend", "prepend": "a".repeat(65)}), "64 times"),
        ("pre_tokenizer", json!({"type": "Sequence", "pretokenizers": letters}), "32 steps"),
        ("pre_tokenizer", split("a".repeat(2049)), "at most 2048"),
        ("pre_tokenizer", split("(".repeat(999) + &")".repeat(999)), "at most 64 deep"),
        ("pre_tokenizer", split("a*a*a*a*a*a*a*a*b".into()), "2048 steps"),
        ("post_processor", wrapping, "at most 64"),
    ] {
        let mut tokenizer: Value = serde_json::from_slice(&sound).unwrap();
        tokenizer[key] = value;
        sandbox.write("llama/tokenizer.json", tokenizer.to_string());
        sandbox
            .capped(&format!("tokenize llama -p {}", "a".repeat(200)))
            .assert_refused(1, &[words]);
    }
}

#[test]
fn input_without_end() {
    let sandbox = Sandbox::new();
    // No length of message makes this template's prompt too many tokens.
    sandbox.write("llama/chat_template.jinja", "{{ messages[0].content[:9] }}");
    for (arguments, words) in [
        ("run llama --ctx 64", "context"),
        ("chat llama --ctx 64 --memory 64MiB --threads 1", "a line is over 1MiB"),
        ("tokenize llama --prompt-file -", "over 32MiB"),
        ("tokenize llama --messages -", "over 32MiB"),
    ] {
        sandbox.capped_on(" ", arguments).assert_refused(1, &["standard input", words]);
    }
}

#[test]
fn one_long_word_is_tokenized_in_time() {
    let sandbox = Sandbox::new();
    // Looking at it all again for each token would be ten billion steps.
    sandbox.write("word.txt", "the".repeat(100_000));
    let tokens = &sandbox.capped("tokenize llama --prompt-file word.txt --json").json()["tokens"];
    assert!(len(tokens) >= 50_000);
}
