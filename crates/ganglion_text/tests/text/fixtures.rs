//! Small models to test with. A case is a base vocabulary and a patch of the keys that differ.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ganglion_text::TextModel;
use serde_json::{Value, json};

pub type Files = BTreeMap<String, Vec<u8>>;

pub static TOKENIZERS: LazyLock<Value> =
    LazyLock::new(|| parse(include_str!("../fixtures/tokenizers.json")));
pub static GGUF: LazyLock<Value> = LazyLock::new(|| parse(include_str!("../fixtures/gguf.json")));

pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
pub const IM_END: u32 = 3;

pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

pub fn typed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn patched(mut base: Value, patch: &Value) -> Value {
    for (key, value) in patch.as_object().unwrap() {
        base[key] = if key == "model" { patched(base[key].take(), value) } else { value.clone() };
    }
    base
}

pub fn spec(fixture: &Value, case: &str) -> Value {
    let case = &fixture["cases"][case];
    patched(fixture["bases"][case["base"].as_str().unwrap()].clone(), &case["patch"])
}

pub fn files<const N: usize>(contents: [(&str, Value); N]) -> Files {
    contents.into_iter().map(|(name, json)| (name.into(), json.to_string().into_bytes())).collect()
}

pub fn model(case: &str) -> TextModel {
    TextModel::from_files(&files([("tokenizer.json", spec(&TOKENIZERS, case))])).unwrap()
}

pub fn gguf_model(case: &str, patch: &Value) -> TextModel {
    TextModel::from_files(&files([("gguf_tokenizer.json", patched(spec(&GGUF, case), patch))]))
        .unwrap()
}

/// The keys of `case`, with more tokens of one of GGUF's types.
pub fn gguf_with_tokens(case: &str, texts: &[&str], token_type: u8) -> Value {
    let mut keys = spec(&GGUF, case);
    for &text in texts {
        keys["tokenizer.ggml.tokens"].as_array_mut().unwrap().push(text.into());
        keys["tokenizer.ggml.token_type"].as_array_mut().unwrap().push(token_type.into());
    }
    keys
}

pub fn with_controls(controls: &[&str], template: &str) -> TextModel {
    let mut keys = gguf_with_tokens("qwen2", controls, 3);
    keys["tokenizer.chat_template"] = template.into();
    gguf_model("qwen2", &keys)
}

pub fn chat_files(case: &str, template: impl Into<Value>) -> Files {
    let config = json!({"chat_template": template.into(), "bos_token": "<s>", "eos_token": {"content": "</s>"}});
    files([("tokenizer.json", spec(&TOKENIZERS, case)), ("tokenizer_config.json", config)])
}

pub fn chat_model(case: &str, template: impl Into<Value>) -> TextModel {
    TextModel::from_files(&chat_files(case, template)).unwrap()
}

pub fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{FEFF}{text}").encode_utf16().flat_map(bytes).collect()
}
