//! `tekken.json`, against what `mistral_common` makes of it.

use std::sync::LazyLock;

use ganglion_text::{Chat, Message, Steering, TextModel};
use serde_json::{Value, json};

use crate::families::{parser, question, read};
use crate::fixtures::*;
use crate::requests::generated::assert_any_history_is_rendered;
use crate::tokenizing::assert_ids_match;

static TEKKEN: LazyLock<Value> = LazyLock::new(|| parse(include_str!("../fixtures/tekken.json")));
const VERSIONS: [&str; 4] = ["v3", "v7", "v11", "v13"];

fn tekken(version: &str) -> TextModel {
    TextModel::from_files(&files([("tekken.json", spec(&TEKKEN, version))])).unwrap()
}

fn changed(version: &str, pointer: &str, value: Value) -> Files {
    let mut file = spec(&TEKKEN, version);
    *file.pointer_mut(pointer).unwrap() = value;
    files([("tekken.json", file)])
}

#[test]
fn texts_have_the_ids_of_mistral_common_and_are_decoded_again() {
    assert_ids_match(&TEKKEN, tekken);
    let model = tekken("v3");
    for text in typed::<Vec<String>>(&TEKKEN["texts"]) {
        assert_eq!(model.decode(&model.encode_plain(&text).unwrap()), text);
    }
    assert_eq!(model.decode(&[19, 20]), "[TOOL_CONTENT]<SPECIAL_20>");
    assert_eq!(model.end_tokens(), [EOS]);
}

#[test]
fn chats_have_the_ids_of_mistral_common() {
    for version in VERSIONS {
        let model = tekken(version);
        for (chat, ids) in typed::<Vec<(Chat, Vec<u32>)>>(&TEKKEN["cases"][version]["chats"]) {
            let encoded = model.encode_chat(&chat).unwrap();
            assert_eq!(encoded.text, model.decode(&ids), "{version}");
            assert_eq!(encoded.tokens, ids, "{version}: {}", encoded.text);
        }
    }
}

#[test]
fn any_history_reaches_each_version_s_template_whole() {
    for version in VERSIONS {
        assert_any_history_is_rendered(version, &tekken(version), 48);
    }
}

#[test]
fn each_version_s_thoughts_and_calls_are_read() {
    for (version, reply) in [
        ("v7", r#"<think>Hm.</think>[TOOL_CALLS][{"name": "now", "arguments": {}}]"#),
        ("v11", "<think>Hm.</think>[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{}"),
        ("v13", "[THINK]Hm.[/THINK][TOOL_CALLS]now[ARGS]{}"),
    ] {
        let model = tekken(version);
        let parser = parser(&model, &question(), &Steering::default());
        assert_eq!(read(&model, &parser, reply), json!(["Hm.", "", [["now", {}]]]), "{version}");
    }
}

#[test]
fn a_checkpoint_s_own_template_serves_any_version() {
    let mut files = changed("v13", "/config/version", json!("v15"));
    files.insert("chat_template.jinja".into(), "{{ bos_token }}{{ messages[0].content }}".into());
    let encoded =
        TextModel::from_files(&files).unwrap().encode_chat(&Chat::new([Message::user("Hi")]));
    assert_eq!(encoded.unwrap().text, "<s>Hi");
}

#[test]
fn what_is_unsupported_or_damaged_is_refused_by_name() {
    for (pointer, value, cause) in [
        ("/config/version", json!("v15"), "the chat format `v15`"),
        ("/config/pattern", json!("(ab)+"), "(ab)+"),
        ("/config/default_vocab_size", json!(4_000_000_000u32), "4000000000"),
        ("/config/default_num_special_tokens", json!(4_000_000_000u32), "4000000000 special"),
        ("/config/default_num_special_tokens", json!(3), "room for 3"),
        ("/special_tokens", json!(null), "`special_tokens` is missing"),
        ("/special_tokens/16/token_str", json!("[X]"), "lacks the special token `[ARGS]`"),
        ("/vocab/7/token_bytes", json!("AA=="), "not the byte 7"),
        ("/vocab/256/token_bytes", json!("AA=="), "tokens 40 and 296 are the same"),
        ("/vocab/256/token_bytes", json!("a-b="), "Base64"),
        ("/vocab/256/rank", json!(9), "rank 9 stands where 256"),
    ] {
        let error = TextModel::from_files(&changed("v13", pointer, value)).unwrap_err().to_string();
        assert!(error.contains("tekken.json") && error.contains(cause), "{error}");
    }
}
