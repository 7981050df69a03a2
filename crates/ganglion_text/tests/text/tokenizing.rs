use ganglion_text::{TextError, TextModel};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::*;

pub fn assert_ids_match(fixture: &Value, load: impl Fn(&str) -> TextModel) {
    let texts: Vec<String> = typed(&fixture["texts"]);
    for (name, case) in fixture["cases"].as_object().unwrap() {
        let model = load(name);
        for (text, ids) in texts.iter().zip(typed::<Vec<Vec<u32>>>(&case["ids"])) {
            assert_eq!(model.encode_raw(text).unwrap(), ids, "{name}: {text:?}");
        }
    }
}

#[test]
fn tokenizer_json_gives_the_ids_of_transformers() {
    assert_ids_match(&TOKENIZERS, model);
}

#[test]
fn gguf_gives_the_ids_of_llama_cpp() {
    assert_ids_match(&GGUF, |name| gguf_model(name, &json!({})));
}

#[test]
fn decoding_gives_the_text_of_transformers() {
    for (name, case) in TOKENIZERS["cases"].as_object().unwrap() {
        let (model, rows) = (model(name), typed::<Vec<Vec<u32>>>(&case["ids"]));
        for (ids, text) in rows.iter().zip(typed::<Vec<String>>(&case["decoded"])) {
            assert_eq!(model.decode(ids), text, "{name}");
        }
    }
}

#[test]
fn very_long_runs_are_encoded_whole() {
    for model in [model("llama3"), model("mistral")] {
        for run in [" ", "l", "\n", "7"] {
            let text = format!("<s>{}x", run.repeat(60_000));
            assert!(model.decode(&model.encode_raw(&text).unwrap()) == text, "{run:?}");
        }
    }
}

#[test]
fn a_pattern_that_backtracks_without_end_is_an_error() {
    let split =
        json!({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "a*a*a*a*a*a*b"}});
    let spec = patched(spec(&TOKENIZERS, "gpt2"), &json!({"pre_tokenizer": split}));
    let model = TextModel::from_files(&files([("tokenizer.json", spec)])).unwrap();
    assert!(matches!(model.encode_raw(&"a".repeat(200)), Err(TextError::TooCostly { .. })));
}

#[test]
fn the_fingerprint_follows_the_vocabulary_and_not_the_format() {
    let fingerprint = model("gpt2").vocab_fingerprint();
    assert_eq!(gguf_model("smollm", &json!({})).vocab_fingerprint(), fingerprint);

    let mut tokens = spec(&GGUF, "smollm")["tokenizer.ggml.tokens"].take();
    tokens.as_array_mut().unwrap().swap(10, 11);
    let swapped = gguf_model("smollm", &json!({"tokenizer.ggml.tokens": tokens}));
    assert_ne!(swapped.vocab_fingerprint(), fingerprint);
}

#[test]
fn any_text_survives_encoding_and_decoding() {
    let models = [model("digits"), gguf_model("spm_bare", &json!({}))];
    proptest!(|(text in r"([^\x07▁<]|[ \nHelo]{0,8}){0,40}")| {
        for model in &models {
            prop_assert_eq!(&model.decode(&model.encode_raw(&text).unwrap()), &text);
        }
    });
}
