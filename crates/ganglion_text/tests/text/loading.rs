use ganglion_text::{Chat, Message, TextError, TextModel, decode_text_file};
use serde_json::{Value, json};

use crate::fixtures::*;

fn refusal(files: &Files) -> String {
    TextModel::from_files(files).unwrap_err().to_string()
}

fn assert_names(message: &str, words: [&str; 2]) {
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
}

#[test]
fn files_load_however_they_were_saved() {
    let clean = chat_files("digits", "{{ bos_token }}{{ messages[0].content }}\n");
    let chat = Chat::new([Message::user("Hello 2024")]);
    let expected = TextModel::from_files(&clean).unwrap().encode_chat(&chat).unwrap();
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| format!("\u{FEFF}{text}").into_bytes(),
        |text| utf16(text, u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    for encode in encodings {
        let resave = |bytes: &[u8]| {
            let mut json: Value = serde_json::from_slice(bytes).unwrap();
            json["pad_token"] = Value::Null;
            json.sort_all_objects();
            encode(&format!("{json:#}").replace('\n', "\r\n"))
        };
        let files = clean.iter().map(|(name, bytes)| (name.clone(), resave(bytes))).collect();
        assert_eq!(TextModel::from_files(&files).unwrap().encode_chat(&chat).unwrap(), expected);
    }
}

#[test]
fn end_tokens_are_gathered_from_every_file_and_the_template() {
    let mut all =
        chat_files("gpt2", "{% for m in messages %}{{ m.content }} <|im_end|>{% endfor %}");
    all.extend(files([
        ("config.json", json!({"eos_token_id": 10, "text_config": {"eos_token_id": 11}})),
        ("generation_config.json", json!({"eos_token_id": [12, 10, -1, 99_999]})),
    ]));
    let model = TextModel::from_files(&all).unwrap();
    assert_eq!(model.end_tokens(), [EOS, IM_END, 10, 11, 12]);
    assert!(model.is_end(IM_END) && !model.is_end(BOS));
    assert_eq!(
        gguf_model("qwen2", &json!({"tokenizer.ggml.eot_token_id": 9})).end_tokens(),
        [EOS, IM_END, 9]
    );
}

#[test]
fn tokens_that_only_the_config_lists_are_added() {
    let id = model("gpt2").vocab_len() as u32;
    let config =
        json!({"added_tokens_decoder": {id.to_string(): {"content": "<|new|>", "special": true}}});
    let files =
        files([("tokenizer.json", spec(&TOKENIZERS, "gpt2")), ("tokenizer_config.json", config)]);
    let model = TextModel::from_files(&files).unwrap();
    assert_eq!(model.encode_raw("<|new|>").unwrap(), [id]);
    assert!(model.is_control(id));
}

#[test]
fn gguf_padding_is_outside_the_vocabulary() {
    let real = spec(&GGUF, "qwen2")["tokenizer.ggml.tokens"].as_array().unwrap().len();
    for token_type in [4, 5] {
        let keys = gguf_with_tokens("qwen2", &[&format!("[PAD{real}]")], token_type);
        assert_eq!(gguf_model("qwen2", &keys).vocab_len(), real);
    }
}

#[test]
fn gguf_end_tokens_are_known_by_name_unless_they_may_be_text() {
    let is_end = |text, token_type| {
        let model = gguf_model("qwen2", &gguf_with_tokens("qwen2", &[text], token_type));
        model.is_end(model.vocab_len() as u32 - 1)
    };
    for text in ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<turn|>", "<|tool_response>"] {
        assert!(is_end(text, 3) && is_end(text, 4), "{text}");
    }
    assert!(is_end("<|end|>", 3) && !is_end("<|end|>", 1) && !is_end("<|im_start|>", 3));
}

#[test]
fn gguf_lists_the_tokens_that_are_never_generated() {
    let model = gguf_model("gemma4", &json!({"tokenizer.ggml.suppress_tokens": [7, -1, 9]}));
    assert_eq!(model.suppressed_tokens(), [7, 9]);
}

#[test]
fn gguf_text_is_composed_where_the_file_asks_for_that() {
    let ids = |nfc: bool, text| {
        let keys =
            json!({"tokenizer.ggml.normalizer.nfc": nfc, "tokenizer.ggml.clean_spaces": true});
        gguf_model("qwen2", &keys).encode_raw(text).unwrap()
    };
    assert_eq!(ids(true, "cafe\u{301}"), ids(false, "café"));
    assert_ne!(ids(false, "cafe\u{301}"), ids(false, "café"));
}

#[test]
fn phi3_control_tokens_swallow_the_space_after_them() {
    let model = gguf_model("spm", &json!({"general.name": "Phi-3-mini"}));
    assert_eq!(model.encode_raw("</s> \n<|im_end|>").unwrap(), [BOS, EOS, IM_END]);
}

#[test]
fn what_is_unsupported_or_damaged_is_refused_by_name() {
    let doubling = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"});
    let repeated_group =
        json!({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(ab)+"}});
    for (patch, name) in [
        (json!({"model": {"type": "Unigram"}}), "Unigram"),
        (json!({"model": {"end_of_word_suffix": "</w>"}}), "end_of_word_suffix"),
        (json!({"model": {"merges": ["no such"]}}), "is not a token"),
        (json!({"model": {"vocab": {"a": 4_000_000_000u32}}}), "4000000000"),
        (json!({"model": {"vocab": {"a": 7, "b": 7}}}), "two tokens have id 7"),
        (
            json!({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}),
            "`Lowercase` in",
        ),
        (json!({"pre_tokenizer": {"type": "Whitespace"}}), "`Whitespace` in"),
        (json!({"pre_tokenizer": repeated_group}), "(ab)+"),
        (
            json!({"normalizer": {"type": "Sequence", "normalizers": vec![doubling; 40]}}),
            "too much rewriting",
        ),
        (json!({"post_processor": {"type": "BertProcessing"}}), "`BertProcessing` in"),
        (json!({"decoder": {"type": "WordPiece"}}), "`WordPiece` in"),
    ] {
        let spec = patched(spec(&TOKENIZERS, "gpt2"), &patch);
        assert_names(&refusal(&files([("tokenizer.json", spec)])), ["tokenizer.json", name]);
    }
    for (patch, name) in [
        (json!({"tokenizer.ggml.model": "bert"}), "`bert`"),
        (json!({"tokenizer.ggml.pre": "klingon"}), "`klingon`"),
        (json!({"tokenizer.ggml.shout": true}), "tokenizer.ggml.shout"),
        (json!({"tokenizer.ggml.token_type": [1]}), "but 1 token types"),
        (json!({"tokenizer.ggml.merges": null}), "tokenizer.ggml.merges"),
    ] {
        let keys = patched(spec(&GGUF, "qwen2"), &patch);
        assert_names(&refusal(&files([("gguf_tokenizer.json", keys)])), ["GGUF", name]);
    }
}

#[test]
fn a_file_that_is_not_json_is_called_what_it_is() {
    for (text, name) in [
        ("", "empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("<!DOCTYPE html>", "HTML"),
        (r#"{"model": {"vocab"#, "cut short"),
    ] {
        assert_names(
            &refusal(&[("tokenizer.json".into(), text.into())].into()),
            ["tokenizer.json", name],
        );
    }
    assert_eq!(TextModel::from_files(&Files::new()).unwrap_err(), TextError::NoTokenizer);
}

#[test]
fn text_files_are_utf8_or_marked_utf16() {
    let text = "é 🙂\r\n";
    let marked = format!("\u{FEFF}{text}").into_bytes();
    for bytes in [text.into(), marked, utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)]
    {
        assert_eq!(decode_text_file(&bytes).unwrap(), text);
    }
    for (bytes, name) in [
        (&b"\xFF\xFE\0\0a\0\0\0"[..], "UTF-32"),
        (b"H\0i\0", "without a byte-order mark"),
        (b"ok\ncaf\xE9", "line 2: probably Windows-1252"),
        (b"\xFF\xFEa\0b", "mid-character"),
        (b"\xFF\xFE\x00\xD8", "surrogate"),
    ] {
        assert_names(&decode_text_file(bytes).unwrap_err().to_string(), [name, "save it as UTF-8"]);
    }
}

#[test]
fn a_template_is_found_wherever_transformers_or_llama_cpp_looks() {
    let render = |files: &Files, has_tools: bool| {
        let mut chat = Chat::new([Message::user("Hi")]);
        chat.tools = has_tools.then(|| vec![json!({"name": "f"})]);
        TextModel::from_files(files).unwrap().encode_chat(&chat).unwrap().text
    };
    let mut all = files([
        ("tokenizer.json", spec(&TOKENIZERS, "gpt2")),
        ("chat_template.json", json!({"chat_template": "processor"})),
    ]);
    assert_eq!(render(&all, false), "processor");
    let config = br#"{"chat_template": "config", "model_max_length": Infinity}"#;
    all.insert("tokenizer_config.json".into(), config.into());
    assert_eq!(render(&all, false), "config");
    all.insert("chat_template.jinja".into(), b"own".into());
    all.insert("additional_chat_templates/tool_use.jinja".into(), b"tools".into());
    assert_eq!([render(&all, false), render(&all, true)], ["own", "tools"]);
}

#[test]
fn the_sampling_keys_that_a_model_has_replace_the_usual_ones() {
    let usual = ganglion_text::Sampling::default();
    let of = |name, keys| {
        let all = files([("gguf_tokenizer.json", spec(&GGUF, "qwen2")), (name, keys)]);
        TextModel::from_files(&all).unwrap().sampling()
    };
    let config = |keys| of("generation_config.json", keys);
    assert_eq!(config(json!({"top_p": 0.5, "top_k": null})), usual.with_top_p(0.5));
    assert_eq!(config(json!({"top_k": -1, "min_p": 0.25})), usual.with_top_k(0).with_min_p(0.25));
    assert!(config(json!({"do_sample": false, "temperature": 0.6})).is_greedy());
    assert!(config(json!({"temperature": "hot"})).validate().is_err());
    assert_eq!(
        of("gguf_sampling.json", json!({"temp": 1, "penalty_repeat": 1.5, "penalty_last_n": -1})),
        usual.with_temperature(1.0).with_repetition_penalty(1.5).with_repetition_window(usize::MAX)
    );
}
