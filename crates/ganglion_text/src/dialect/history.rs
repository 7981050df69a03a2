//! Converts messages from the forms that OpenAI clients send to the form that a template reads.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::{Dialect, call_ids};
use crate::calls::{self, CallFormat, Cursor};
use crate::chat::{self, THOUGHT_FIELDS};
use crate::{Chat, Message, TextError, ToolCall};

/// The messages of `chat`, with the changes that every chat gets.
pub(super) fn adapt(chat: &Chat, dialect: &Dialect) -> Result<Vec<Message>, TextError> {
    let mut messages = chat.messages.clone();
    messages.iter_mut().for_each(replace_function_calling);
    if chat.continue_final_message {
        chat::tag_end(&mut messages)?;
    }
    messages.iter_mut().for_each(|message| message.flatten(dialect.reads_thought_parts));
    adapt_developer(&mut messages, dialect);
    link_calls(&mut messages, dialect.format);
    call_ids::order_results(&mut messages);
    if matches!(dialect.format, CallFormat::Llama | CallFormat::Harmony) {
        messages = one_call_a_turn(messages);
    }
    Ok(messages)
}

pub(super) fn instructs(message: &Message) -> bool {
    matches!(&*message.role, "system" | "developer")
}

pub(super) fn has_calls(message: &Message) -> bool {
    message.fields.contains_key("tool_calls")
}

/// Moves the text of a message that also has tool calls into a separate, earlier turn.
pub(super) fn text_before_calls(mut message: Message) -> impl Iterator<Item = Message> {
    let text = (has_calls(&message) && !message.is_blank())
        .then(|| Message { content: message.content.replace("".into()), ..Message::assistant("") });
    text.into_iter().chain([message])
}

/// OpenAI's deprecated `function_call` and role `function` become a tool's call and result.
fn replace_function_calling(message: &mut Message) {
    if message.role == "function" {
        message.role = "tool".into();
    }
    if let Some(call) = message.fields.shift_remove("function_call").filter(Value::is_object) {
        match message.fields.entry("tool_calls").or_insert(Value::Null) {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }
}

/// Merges leading system and developer messages, because templates expect only one, and renames
/// `developer` if the template lacks that role.
fn adapt_developer(messages: &mut Vec<Message>, dialect: &Dialect) {
    let lead = &messages[..messages.iter().take_while(|message| instructs(message)).count()];
    if lead.len() > 1
        && lead.iter().any(|message| message.role == "developer")
        && let Some(texts) = lead.iter().map(Message::text).collect::<Option<Vec<_>>>()
    {
        let (count, joined) = (lead.len(), Message::system(texts.join("\n\n")));
        messages.splice(..count, [joined]);
    }
    if !dialect.knows_developer {
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            message.role = "system".into();
        }
    }
}

/// Gives each call an id and an object of arguments, and each result its call's id and name.
fn link_calls(messages: &mut [Message], format: CallFormat) {
    let is_picky = matches!(format, CallFormat::MistralList | CallFormat::Mistral);
    let fitted = |id: &str| match is_picky && !calls::has_id_shape(id) {
        true => calls::id_from(id.bytes().map(u64::from)),
        false => id.to_owned(),
    };
    let mut unanswered = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        if let Some(listed) = message.fields.get_mut("tool_calls").map(Value::take) {
            let mut calls = read_calls(listed, |place| calls::id_from([index as u64, place]));
            calls.iter_mut().for_each(|call| call.id = fitted(&call.id));
            message.set_tool_calls(&calls);
            if !calls.is_empty() {
                unanswered = calls;
            }
        }
        if message.role == "tool" {
            let id = message.tool_call_id().map(fitted);
            let answers = |call: &ToolCall| id.as_ref().is_none_or(|id| *id == call.id);
            let call = unanswered.iter().position(answers).map(|at| unanswered.remove(at));
            let (id, name) = call.map_or((id, None), |call| (Some(call.id), Some(call.name)));
            message.fields.extend(id.map(|id| ("tool_call_id".into(), id.into())));
            if message.fields.get("name").is_none_or(Value::is_null) {
                message.fields.insert("name".into(), name.into());
            }
        }
    }
}

impl Message {
    /// The tools that this message calls. A call that was written without an id has an empty one.
    pub fn tool_calls(&self) -> Vec<ToolCall> {
        read_calls(self.fields.get("tool_calls").cloned().unwrap_or_default(), |_| String::new())
    }
}

/// A call without an id gets the `missing_id` for its place in the list.
fn read_calls(listed: Value, missing_id: impl Fn(u64) -> String) -> Vec<ToolCall> {
    let listed = match listed {
        Value::Array(calls) => calls,
        Value::Null => Vec::new(),
        call => vec![call],
    };
    listed.into_iter().zip(0..).map(|(call, place)| read_call(call, || missing_id(place))).collect()
}

fn read_call(mut call: Value, missing_id: impl FnOnce() -> String) -> ToolCall {
    let id = call["id"].as_str().map_or_else(missing_id, str::to_owned);
    let kind = ["function", "custom"].into_iter().find(|&kind| call[kind].is_object());
    let called = if let Some(kind) = kind { &mut call[kind] } else { &mut call };
    let name = called["name"].as_str().unwrap_or("unknown").to_owned();
    // A custom tool's input is free text.
    let key = if kind == Some("custom") { "input" } else { "arguments" };
    let given = called.get_mut(key).map(Value::take).unwrap_or_default();
    let parsed = given.as_str().filter(|_| kind != Some("custom")).and_then(parse_arguments);
    let arguments = match (parsed, given) {
        (Some(arguments), _) | (_, Value::Object(arguments)) => arguments,
        (_, Value::Null) => Map::new(),
        // The model is shown what it wrote, even if that was cut off.
        (_, other) => Map::from_iter([(key.to_owned(), other)]),
    };
    ToolCall::new(id, name, arguments.into())
}

fn parse_arguments(text: &str) -> Option<Map<String, Value>> {
    if ["", "null"].contains(&text.trim()) {
        return Some(Map::new());
    }
    let mut cursor = Cursor(text);
    cursor.object().ok().filter(|_| cursor.0.trim().is_empty())
}

/// Llama's template refuses a second call in a turn, and gpt-oss's drops it. So each call gets a
/// turn of its own, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut rest = VecDeque::from(messages);
    let mut turns = Vec::new();
    while let Some(mut message) = rest.pop_front() {
        let Some(Value::Array(calls)) = message.fields.get_mut("tool_calls").map(Value::take)
        else {
            turns.push(message);
            continue;
        };
        for call in calls {
            let mut results = rest.iter().take_while(|next| next.role == "tool");
            let result = results.position(|result| result.tool_call_id() == call["id"].as_str());
            message.fields.insert("tool_calls".into(), vec![call].into());
            turns.push(std::mem::replace(&mut message, Message::assistant("")));
            turns.extend(result.and_then(|at| rest.remove(at)));
        }
    }
    turns
}

/// gpt-oss's template treats text before a call as reasoning, and drops it once an answer has
/// followed. Such text is therefore moved to its own turn.
pub(super) fn place_text_for_harmony(mut messages: Vec<Message>) -> Vec<Message> {
    let answers = |message: &Message| message.role == "assistant" && !has_calls(message);
    let answered = messages.iter().rposition(answers).unwrap_or(0);
    messages[answered..].iter_mut().for_each(think_aloud);
    messages.into_iter().flat_map(text_before_calls).collect()
}

/// Merges text into the reasoning, because gpt-oss's template rejects a turn with calls that has
/// both.
fn think_aloud(message: &mut Message) {
    if !has_calls(message) || message.text().is_none_or(str::is_empty) {
        return;
    }
    let said = message.content.replace("".into());
    let thoughts = THOUGHT_FIELDS.map(|it| message.fields.remove(it));
    let thought = thoughts.iter().flatten().find_map(Value::as_str);
    let texts: Vec<_> = thought.into_iter().chain(said.as_ref().and_then(Value::as_str)).collect();
    message.fields.insert("thinking".into(), texts.join("\n\n").into());
}
