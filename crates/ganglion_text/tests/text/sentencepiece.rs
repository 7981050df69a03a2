//! A `tokenizer.model` in place of a `tokenizer.json`.

use std::collections::BTreeMap;

use ganglion_text::{TextError, TextModel};
use serde_json::{Value, json};

use crate::fixtures::{EOS, files, parse, typed};

const MODEL: &[u8] = include_bytes!("../fixtures/tokenizer.model");
const EXPECTED: &str = include_str!("../fixtures/sentencepiece.json");

fn load(model: &[u8], added: Value, config: Value) -> Result<TextModel, TextError> {
    let mut files = files([("added_tokens.json", added), ("tokenizer_config.json", config)]);
    files.insert("tokenizer.model".into(), model.into());
    TextModel::from_files(&files)
}

#[test]
fn a_sentencepiece_model_gives_its_reference_s_ids() {
    let expected = parse(EXPECTED);
    for case in expected["cases"].as_array().unwrap() {
        let model = load(MODEL, expected["added"].clone(), case["config"].clone()).unwrap();
        for (text, ids) in typed::<BTreeMap<String, Vec<u32>>>(&case["ids"]) {
            assert_eq!(model.encode_raw(&text).unwrap(), ids, "{text:?} with {}", case["config"]);
        }
    }
}

#[test]
fn a_sentencepiece_model_decodes_and_knows_its_end_tokens() {
    let added = json!({"<|im_end|>": 340, "<|im_start|>": 341, "<think>": 342});
    assert_eq!(load(MODEL, added.clone(), json!({})).unwrap().end_tokens(), [EOS]);
    let config = json!({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]});
    let model = load(MODEL, added, config).unwrap();
    assert_eq!(model.end_tokens(), [340]);
    assert_eq!([340, 341, 342].map(|token| model.is_control(token)), [true, true, false]);
    let text = "the  café [hot] 🦀\n";
    assert_eq!(model.decode(&model.encode_raw(text).unwrap()[1..]), text);
}

#[test]
fn a_sentencepiece_model_that_is_damaged_or_unlike_llama_s_is_refused() {
    // A section that is written again replaces the first.
    let with = |section: &[u8]| [MODEL, section].concat();
    for (model, added, config, words) in [
        (with(b"\x12\x02\x18\x01"), json!({}), json!({}), "other than BPE"),
        (with(b"\x12\x02\x18\x02"), json!({}), json!({}), "byte_fallback"),
        (with(b"\x1a\x03\x12\x01x"), json!({}), json!({}), "normalization rules"),
        (with(b"\x1a\x02\x20\x01"), json!({}), json!({}), "remove_extra_whitespaces"),
        (with(b"\x0a\x03\x0a\x01\xff"), json!({}), json!({}), "not a whole SentencePiece model"),
        (with(b""), json!({}), json!({"tokenizer_class": "T5Tokenizer"}), "T5Tokenizer"),
        (with(b""), json!({"<far>": u32::MAX}), json!({}), "far beyond"),
        (with(b""), json!({"<a>": 340, "<b>": 340}), json!({}), "another token"),
    ] {
        let message = load(&model, added, config).unwrap_err().to_string();
        assert!(message.contains(words), "`{words}` is not in: {message}");
    }
    for len in (0..MODEL.len()).step_by(97) {
        let error = load(&MODEL[..len], json!({}), json!({})).unwrap_err();
        assert!(matches!(error, TextError::Malformed { file: "tokenizer.model", .. }), "{error}");
    }
}

#[test]
fn a_continuation_gets_no_space_before_its_first_word() {
    let model = load(MODEL, json!({}), json!({})).unwrap();
    let spelling = |tokens: Vec<u32>| {
        let mut bytes = Vec::new();
        tokens.into_iter().for_each(|token| model.append_token_bytes(token, &mut bytes));
        String::from_utf8(bytes).unwrap()
    };
    assert_eq!(spelling(model.encode_plain("the sky").unwrap()), " the sky");
    for text in ["the sky", " the sky"] {
        assert_eq!(spelling(model.encode_continuation(text).unwrap()), text);
    }
}
