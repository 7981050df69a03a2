//! Converts a history of content blocks or items into a chat template's messages.

use bevy_ganglion::Message;
use serde_json::{Value, json};

/// Messages in which the reasoning, text and tool calls of each assistant turn are merged.
#[derive(Default)]
pub struct Turns(pub Vec<Message>);

impl Turns {
    pub fn say(&mut self, role: &str, text: String) {
        if role != "assistant" {
            return self.0.push(Message::new(role, text));
        }
        append(self.assistant().content.get_or_insert_default(), &text);
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.assistant().fields.entry("reasoning_content").or_insert(Value::Null), text);
        }
    }

    /// The `arguments` are an object, or the JSON of one.
    pub fn call(&mut self, id: &str, name: &str, arguments: &Value) {
        let function = json!({ "name": name, "arguments": arguments });
        let calls = self.assistant().fields.entry("tool_calls").or_insert(json!([]));
        let call = json!({ "id": id, "type": "function", "function": function });
        calls.as_array_mut().into_iter().for_each(|calls| calls.push(call.clone()));
    }

    pub fn answer(&mut self, call_id: &str, result: String) {
        self.0.push(Message::tool(call_id, result));
    }

    fn assistant(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != "assistant") {
            self.0.push(Message::assistant(""));
        }
        self.0.last_mut().expect("there is one now")
    }
}

fn append(to: &mut Value, more: &str) {
    match to {
        Value::String(text) if !text.is_empty() => text.extend(["\n", more]),
        _ => *to = more.into(),
    }
}

/// The text of `content`, which is a string or a list of text parts. The error describes any other
/// content.
pub fn text_of(content: &Value) -> Result<String, String> {
    let Value::Array(parts) = content else {
        let text = content.as_str().or(content.is_null().then_some(""));
        return Ok(text.ok_or("content must be a string or a list of parts")?.to_owned());
    };
    let texts = parts.iter().map(|part| {
        let text = part["text"].as_str().or(part["refusal"].as_str());
        text.ok_or_else(|| {
            format!("this server reads only text, and not a part of the type {}", part["type"])
        })
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// The text of a tool's result. Images and files become a placeholder instead of an error, because
/// an agent cannot remove them from its history.
pub fn result_of(content: &Value) -> Result<String, String> {
    let Value::Array(parts) = content else { return text_of(content) };
    let texts = parts.iter().map(|part| {
        part["text"].as_str().unwrap_or("[This part is not text, and cannot be shown.]")
    });
    Ok(texts.collect::<Vec<_>>().join("\n"))
}

/// A field of an `object` that must be a string.
pub fn string<'a>(object: &'a Value, key: &str) -> Result<&'a str, String> {
    object[key].as_str().ok_or_else(|| format!("it needs a string in `{key}`"))
}
