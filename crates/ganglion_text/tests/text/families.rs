//! Models that have each family's markup, and a way to feed them a reply.

use ganglion_text::{Chat, Message, ReplyParser, Steering, TextModel, ThinkingAndCalls};
use serde_json::{Value, json};

use crate::fixtures::with_controls;

/// Writes each message's role and content, and so passes over tools and calls.
pub const PLAIN: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}";

/// What each family's template mentions, and its control tokens.
const FAMILIES: [(&str, &str, &[&str]); 16] = [
    ("glm", "<tool_call> <arg_key> </think>", &["<|user|>", "<|observation|>"]),
    (
        "glm with tokens",
        "<tool_call> <arg_key> </think>",
        &[
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ],
    ),
    (
        "deepseek",
        "<｜tool▁sep｜> </think>",
        &[
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁sep｜>",
            "<｜tool▁call▁end｜>",
            "<｜tool▁calls▁end｜>",
        ],
    ),
    ("deepseek r1", "<｜tool▁sep｜> ```json </think>", &[]),
    (
        "kimi",
        "<|tool_call_argument_begin|>",
        &[
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
            "<|tool_calls_section_end|>",
            "[EOS]",
        ],
    ),
    ("nemotron", "<TOOLCALL> </think> /no_think", &[]),
    ("qwen", "<tool_call> </think> enable_thinking", &[]),
    ("xml", "<function= <parameter= </think>", &[]),
    ("llama", "<|start_header_id|> ipython", &["<|python_tag|>"]),
    ("granite", "<|tool_call|>", &["<|tool_call|>"]),
    ("granite 3.3", "<|tool_call|> </think> <response></response>", &["<|tool_call|>"]),
    ("old mistral", "[TOOL_CALLS]", &["[TOOL_CALLS]"]),
    (
        "mistral",
        "[TOOL_CALLS] [ARGS]",
        &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    (
        "gemma",
        "<|tool_call>",
        &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>", "<|tool_response>"],
    ),
    ("lfm2", "<|tool_list_start|>", &["<|tool_call_start|>", "<|tool_call_end|>"]),
    (
        "harmony",
        "<|channel|> <|message|>",
        &[
            "<|start|>",
            "<|channel|>",
            "<|constrain|>",
            "<|message|>",
            "<|end|>",
            "<|return|>",
            "<|call|>",
        ],
    ),
];

/// A model of the family `name`, whose template writes what `template` does.
pub fn family(name: &str, template: &str) -> TextModel {
    let (_, signs, controls) = FAMILIES.iter().find(|family| family.0 == name).unwrap();
    with_controls(controls, &format!("{{% set signs = '{signs}' %}}{template}"))
}

/// The same, with a template that names the tools and writes the messages' content.
pub fn speaker(name: &str) -> TextModel {
    family(
        name,
        &format!("{{% for t in tools or [] %}}{{{{ t.function.name }}}} {{% endfor %}}{PLAIN}"),
    )
}

pub fn tools() -> Vec<Value> {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 24}},
    });
    let parameters = json!({
        "type": "object",
        "properties": properties,
        "required": ["city"],
        "$defs": {"text": {"type": "string"}},
    });
    let functions = [json!({"name": "weather", "parameters": parameters}), json!({"name": "now"})];
    functions.map(|function| json!({"type": "function", "function": function})).into()
}

pub fn question() -> Chat {
    let mut chat = Chat::new([Message::user("Is it cold?")]);
    chat.tools = Some(tools());
    chat
}

pub fn steering(change: impl FnOnce(&mut Steering)) -> Steering {
    let mut steering = Steering::default();
    change(&mut steering);
    steering
}

pub fn parser(model: &TextModel, chat: &Chat, steering: &Steering) -> ReplyParser {
    let prompt = model.encode_request(chat, steering).unwrap().tokens;
    model.reply_parser(&prompt, chat.tools.as_deref().unwrap_or_default(), steering, 0)
}

pub fn read_chunks<'a>(
    mut parser: ReplyParser,
    chunks: impl IntoIterator<Item = &'a str>,
) -> (String, ThinkingAndCalls) {
    let (mut text, mut extras) = (String::new(), ThinkingAndCalls::default());
    for chunk in chunks.into_iter().map(Some).chain([None]) {
        let parsed = match chunk {
            Some(chunk) => parser.push(chunk),
            None => parser.finish(""),
        };
        text += parsed.text;
        extras.append(&parsed.extras);
    }
    (text, extras)
}

/// `[thinking, answer, [[name, arguments], ...]]`, which must be the same whether the reply comes
/// as its tokens, a character at a time, or cut in two at any place.
#[track_caller]
pub fn read(model: &TextModel, parser: &ReplyParser, reply: &str) -> Value {
    let summary = |chunks: Vec<&str>| {
        let (text, extras) = read_chunks(parser.clone(), chunks);
        let calls = extras.tool_calls.iter().map(|call| json!([call.name, call.arguments]));
        json!([extras.thinking, text, calls.collect::<Value>()])
    };
    let whole = summary(reply.split_inclusive(|_| true).collect());
    for (at, _) in reply.char_indices() {
        let (first, second) = reply.split_at(at);
        assert_eq!(summary(vec![first, second]), whole, "{first:?} and then {second:?}");
    }
    let (mut decoder, tokens) = (parser.decoder(), model.encode_raw(reply).unwrap());
    let texts: Vec<_> = tokens.iter().map(|&token| decoder.push(model, token).to_owned()).collect();
    assert_eq!(summary(texts.iter().map(String::as_str).collect()), whole, "{texts:?}");
    whole
}
