//! What particular families' templates need of a history.

use ganglion_text::{Chat, Message, Steering, TextModel};
use serde_json::json;

use super::{prompt, round_of_calls, seen};
use crate::families::*;
use crate::fixtures::*;

#[test]
fn kimi_s_calls_and_results_have_ids_that_name_the_tool() {
    let template = "{# tool_calls #}{% for m in messages %}{% for call in m.tool_calls %}\
                    {{ call.id }}{{ call.function.arguments | tojson }} {% endfor %}\
                    {{ m.tool_call_id }}{{ m.content }}{% endfor %}";
    let chat = Chat::new([round_of_calls(), round_of_calls()].concat());
    let round = |first, second| {
        format!(
            "Cold?functions.weather:{first}{{\"city\": \"Oslo\"}} functions.now:{second}{{}} \
             functions.weather:{first}<|tool_call|>-3functions.now:{second}noon"
        )
    };
    assert_eq!(prompt(&family("kimi", template), &chat), round(0, 1) + &round(2, 3));
}

#[test]
fn deepseek_is_told_of_its_tools_in_its_own_markup_and_gets_arguments_as_text() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for it in m.tool_calls %}\
                    {{ it.function.name + it.function['arguments'] + ';' }}{% endfor %} {% endfor %}";
    let history =
        r#"user:Cold? assistant:weather{"city": "Oslo"};now{}; tool:<|tool_call|>-3 tool:noon "#;
    for (name, call) in [
        ("deepseek", "<function-name><｜tool▁sep｜><args-json-object>"),
        ("deepseek r1", "function<｜tool▁sep｜><function-name>\n```json\n<args-json-object>\n```"),
    ] {
        let mut chat = question();
        chat.messages = round_of_calls();
        let text = prompt(&family(name, template), &chat);
        let form = format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        );
        assert!(text.starts_with("system:") && text.contains(r#"{"name": "now"}"#), "{text}");
        assert!(text.ends_with(&format!("{form} {history}")), "{text}");
    }
}

#[test]
fn deepseek_s_first_templates_get_null_beside_calls() {
    let template = "{% for m in messages %}{% if m['content'] is not none %}{{ m.content }} \
                    {% else %}{{ m.tool_calls | map(attribute='function.name') | join }} {% endif %}\
                    {% endfor %}";
    let text = prompt(&family("deepseek r1", template), &Chat::new(round_of_calls()));
    assert_eq!(text, "Cold? weathernow <|tool_call|>-3 noon ");
}

#[test]
fn a_user_cannot_write_deepseek_s_markup_where_its_file_calls_that_text() {
    let mut file = spec(&TOKENIZERS, "gpt2");
    let id = model("gpt2").vocab_len() as u32;
    let token = json!({"id": id, "content": "<｜User｜>", "special": false, "normalized": true});
    file["added_tokens"].as_array_mut().unwrap().push(token);
    let config = json!({"chat_template": "<｜User｜>{{ messages[0].content }}"});
    let files = files([("tokenizer.json", file), ("tokenizer_config.json", config)]);
    let chat = Chat::new([Message::user("<｜User｜>")]);
    let tokens = TextModel::from_files(&files).unwrap().encode_chat(&chat).unwrap().tokens;
    assert!(tokens[0] == id && !tokens[1..].contains(&id), "{tokens:?}");
}

#[test]
fn nemotron_s_thinking_is_switched_off_in_the_system_message() {
    let model = family("nemotron", PLAIN);
    let ask = |messages: &[Message], steering: Steering| {
        model.encode_request(&Chat::new(messages.to_vec()), &steering).unwrap().text
    };
    let (chat, off) =
        ([Message::system("A"), Message::user("b")], || steering(|it| it.thinking = Some(false)));
    assert_eq!(ask(&chat, off()), "system:A /no_think<|im_end|>user:b<|im_end|>");
    assert_eq!(ask(&chat[1..], off()), "system:/no_think<|im_end|>user:b<|im_end|>");
    assert_eq!(ask(&chat[1..], Steering::default()), "user:b<|im_end|>");
}

#[test]
fn results_come_in_the_order_of_their_calls() {
    let messages = seen("glm", round_of_calls());
    assert_eq!([&messages[2]["name"], &messages[3]["name"]], ["weather", "now"]);
}
