//! What becomes of histories and tools that a template does not take as they stand.

use ganglion_text::{Chat, Message};
use serde_json::{Value, json};

use super::generated::alternating;
use super::{prompt, round_of_calls, seen};
use crate::families::*;
use crate::fixtures::*;

#[test]
fn turns_are_joined_or_added_only_for_a_template_that_needs_them_to_alternate() {
    let turns = [("assistant", "a"), ("user", "b"), ("assistant", ""), ("user", "c")];
    let mut chat = Chat::new(turns.map(|(role, text)| Message::new(role, text)));
    let ends_as_bars = |model, chat: &Chat| prompt(&model, chat).replace("<|im_end|>", "|");
    assert_eq!(ends_as_bars(speaker("qwen"), &chat), "assistant:a|user:b|assistant:|user:c|");
    assert_eq!(ends_as_bars(alternating(), &chat), "nulluser:...|assistant:a|user:b\n\nc|");

    chat.messages = round_of_calls();
    chat.messages.extend([Message::user("d"), Message::tool("stray", "e")]);
    let text = ends_as_bars(alternating(), &chat);
    assert!(
        text.ends_with("noon|assistant:Understood.|user:d\n\nA tool returned:\n\ne|"),
        "{text}"
    );
}

#[test]
fn arguments_that_are_no_object_reach_the_template_inside_one() {
    for (given, expected) in [
        (r#"{"city": "Os"#, json!({"arguments": r#"{"city": "Os"#})),
        ("[1]", json!({"arguments": "[1]"})),
        (r#"{"city": "a\ud83d"}"#, json!({"city": "a\u{FFFD}"})),
    ] {
        let mut messages = round_of_calls();
        messages[1].fields["tool_calls"][0]["function"]["arguments"] = given.into();
        assert_eq!(seen("qwen", messages)[1]["tool_calls"][0]["function"]["arguments"], expected);
    }
}

#[test]
fn a_thinking_part_is_reasoning_unless_the_template_reads_such_parts() {
    let parts = json!([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]);
    let messages: Vec<Message> = typed(&json!([{"role": "assistant", "content": parts}]));
    let turn = &seen("qwen", messages.clone())[0];
    assert_eq!([&turn["reasoning_content"], &turn["content"]], ["Add.", "4"]);
    let reader = family("mistral", "{# [THINK] 'thinking' #}{{ messages[0].content | tojson }}");
    assert_eq!(parse(&prompt(&reader, &Chat::new(messages))), parts);
}

#[test]
fn only_a_tool_that_the_template_fails_on_is_made_plainer() {
    let template = "{% for t in tools %}{{ t.function.name }}({{ t.function.description }}\
        {% for p in t.function.parameters.properties.values() %}{{ '' + p.type }}=\
        {{ '' + p.default if p.enum else p.default | tojson }}{% endfor %}){% endfor %}";
    let tool =
        |name, schema: Value| json!({"name": name, "parameters": {"properties": {"p": schema}}});
    let mut chat = question();
    chat.tools = Some(vec![
        tool("a", json!({"type": "integer", "default": 1})),
        tool("b", json!({"type": "integer", "enum": [1, 2], "default": 2})),
        tool("c", json!({"type": ["null"]})),
    ]);
    let schema = r#"{"properties": {"p": {"type": ["null"]}}}"#;
    let expected =
        format!("a(integer=1)b(integer=2)c(Its arguments have the JSON schema {schema})");
    assert_eq!(prompt(&family("harmony", template), &chat), expected);
}
