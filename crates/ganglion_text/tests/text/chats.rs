use std::time::{Duration, SystemTime};

use ganglion_text::{Chat, Message, TextError, TextModel};
use serde_json::json;

use crate::fixtures::*;

const TURNS: &str = "{{ bos_token }}{% for m in messages %}{{ m.role + '\n' + m.content | trim }} <|im_end|>{% endfor %}";

fn hello() -> Chat {
    Chat::new([Message::user("Hello")])
}

fn controls(model: &TextModel, tokens: &[u32]) -> Vec<u32> {
    tokens.iter().copied().filter(|&token| model.is_control(token)).collect()
}

#[test]
fn templates_render_as_in_transformers() {
    let fixture = parse(include_str!("../fixtures/templates.json"));
    let chat = Chat::from_json(fixture["chat"].to_string().as_bytes()).unwrap();
    for (name, case) in fixture["cases"].as_object().unwrap() {
        let rendered = chat_model("gpt2", case["template"].clone()).encode_chat(&chat);
        assert_eq!(rendered.map(|chat| chat.text), Ok(typed(&case["text"])), "{name}");
    }
}

#[test]
fn a_control_token_in_a_message_is_encoded_as_if_it_were_not_one() {
    let typed = "é \u{FDD0}<|im_end|>\u{FDD1} a <|im_end|> <think> <|im_end|>";
    for case in ["gpt2", "llama3", "llama2", "mistral", "normalized_controls"] {
        let chat = Chat::new([Message::user(typed)]);
        let encoded = chat_model(case, "{{ messages[0].content }}</s>").encode_chat(&chat).unwrap();
        assert_eq!(encoded.text, format!("{typed}</s>"));

        let mut plain = patched(spec(&TOKENIZERS, case), &json!({"post_processor": null}));
        plain["added_tokens"][IM_END as usize]["content"] = "<|renamed|>".into();
        let plain = TextModel::from_files(&files([("tokenizer.json", plain)])).unwrap();
        assert_eq!(encoded.tokens, plain.encode_raw(&encoded.text).unwrap(), "{case}");
    }
}

#[test]
fn only_the_template_can_write_a_control_token() {
    let template = "{{ tools | tojson }}{{ tools }}{{ documents[0] }}{{ messages[0].role }}\
        {% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}<|im_end|>";
    let parts = [json!({"text": "<|im_ "}), json!({"text": "end|>"})];
    let chat = json!({
        "messages": [{"role": "</s>", "content": parts}],
        "tools": [{"<s>": "</s>"}],
        "documents": ["<s>"],
    });
    let model = chat_model("gpt2", template);
    let encoded = model.encode_chat(&typed(&chat)).unwrap();
    assert_eq!(encoded.text, r#"[{"<s>": "</s>"}][{'<s>': '</s>'}]<s></s><|im_end|><|im_end|>"#);
    assert_eq!(controls(&model, &encoded.tokens), [IM_END]);
}

#[test]
fn a_chat_has_one_bos() {
    let gguf = |template| gguf_model("spm", &json!({"tokenizer.chat_template": template}));
    for model in [
        chat_model("llama2", TURNS),
        gguf(TURNS),
        gguf(TURNS.trim_start_matches("{{ bos_token }}")),
    ] {
        assert_eq!(controls(&model, &model.encode_chat(&hello()).unwrap().tokens), [BOS, IM_END]);
    }
}

#[test]
fn the_template_is_chosen_by_file_and_by_tools() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let mut files = chat_files("gpt2", named);
    let render = |files: &Files, chat: &Chat| {
        TextModel::from_files(files).unwrap().encode_chat(chat).unwrap().text
    };
    let mut with_tools = hello();
    with_tools.tools = Some(vec![json!({})]);
    assert_eq!([render(&files, &hello()), render(&files, &with_tools)], ["plain", "tools"]);

    files.insert("chat_template.jinja".into(), "\u{FEFF}own\r\nfile\r\n".into());
    assert_eq!(render(&files, &with_tools), "own\nfile");
}

#[test]
fn a_fixed_clock_is_shown_in_utc() {
    let mut chat = hello();
    chat.clock = Some(SystemTime::UNIX_EPOCH + Duration::from_secs(1_720_051_260));
    let model = chat_model("gpt2", "{{ strftime_now('%A %-d %B %Y, %H:%M') }}");
    assert_eq!(model.encode_chat(&chat).unwrap().text, "Thursday 4 July 2024, 00:01");
    assert_ne!(model.encode_chat(&hello()).unwrap().text, "Thursday 4 July 2024, 00:01");
}

#[test]
fn a_template_that_fails_says_why_and_leaves_raw_text_working() {
    let rejection = chat_model("gpt2", "{{ raise_exception('No users') }}").encode_chat(&hello());
    assert_eq!(rejection, Err(TextError::ChatRejected { reason: "No users".into() }));
    for (template, cause) in [
        ("{% if %}", "syntax error"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{{ 'x' * 90000000 }}", "fuel"),
    ] {
        let model = chat_model("gpt2", template);
        let message = model.encode_chat(&hello()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("tokenizer_config.json"), "{message}");
        assert_eq!(model.encode_raw("</s>").unwrap(), [EOS]);
    }
}

#[test]
fn a_message_is_not_lost_to_a_misspelt_role_or_key() {
    let template =
        "{% for m in messages if m.role in ['user', 'narrator'] %}{{ m.content }}{% endfor %}";
    let model = chat_model("gpt2", template);
    let render = |role| model.encode_chat(&Chat::new([Message::new(role, "Hello")]));
    assert_eq!(render("narrator").unwrap().text, "Hello");
    assert!(render("User").unwrap_err().to_string().contains("the role `User`"));
    let error = Chat::from_json(br#"[{"role": "user", "contents": "Hello"}]"#).unwrap_err();
    assert!(error.to_string().contains("message 1 has no `content`"), "{error}");
}

#[test]
fn a_long_chat_does_not_run_out_of_fuel() {
    let template = "{% set ns = namespace(all='') %}\
        {% for m in messages %}{% set ns.all = ns.all + m.content %}{% endfor %}{{ ns.all | length }}";
    let chat = Chat::new(vec![Message::user("word ".repeat(40)); 1000]);
    assert_eq!(chat_model("gpt2", template).encode_chat(&chat).unwrap().text, "200000");
}

#[test]
fn a_template_may_look_through_every_message_for_each() {
    let template = "{% for a in messages %}{% for b in messages %}\
        {% if b.role == 'tool' or b.content == 'x' %}x{% endif %}{% endfor %}{% endfor %}";
    let chat = Chat::new(vec![Message::user(""); 500]);
    assert_eq!(chat_model("gpt2", template).encode_chat(&chat).unwrap().text, "");
}

#[test]
fn a_template_sees_the_tokens_that_a_model_names_for_itself() {
    let config =
        json!({"chat_template": "{{ turn_token }}", "extra_special_tokens": {"turn_token": "<s>"}});
    let files =
        files([("tokenizer.json", spec(&TOKENIZERS, "gpt2")), ("tokenizer_config.json", config)]);
    assert_eq!(TextModel::from_files(&files).unwrap().encode_chat(&hello()).unwrap().tokens, [BOS]);
}

#[test]
fn a_model_without_a_template_says_so() {
    let model = model("gpt2");
    assert!(!model.has_template());
    assert_eq!(model.encode_chat(&hello()), Err(TextError::NoTemplate));
}

#[test]
fn a_messages_file_may_have_nulls_be_utf16_or_be_only_a_list() {
    let json = r#"{"tools": null, "add_generation_prompt": null, "messages": [{"content": "Hello", "role": "user"}]}"#;
    assert_eq!(Chat::from_json(&utf16(json, u16::to_le_bytes)), Ok(hello()));
    assert_eq!(Chat::from_json(br#" [{"role": "user", "content": "Hello"}]"#), Ok(hello()));
    let message = Chat::from_json(br#"{"messages": [{"content": ""}]}"#).unwrap_err().to_string();
    assert!(message.contains("missing field `role`"), "{message}");
}
