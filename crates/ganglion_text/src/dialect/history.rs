//! From a chat as OpenAI's clients send it to the shape that a template reads.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::Dialect;
use crate::calls::{self, CallFormat};
use crate::{Chat, Message, TextError, ToolCall};

pub(super) fn adapt(chat: &Chat, dialect: &Dialect) -> Result<Chat, TextError> {
    let mut chat = chat.clone();
    chat.tools.iter_mut().flatten().for_each(|tool| complete(tool, dialect.format));
    chat.messages.iter_mut().for_each(flatten_content);
    adapt_developer(&mut chat.messages, dialect);
    link_calls(&mut chat.messages, dialect.format)?;
    if matches!(dialect.format, CallFormat::Llama | CallFormat::Harmony) {
        chat.messages = one_call_a_turn(chat.messages);
    }
    if dialect.format == CallFormat::Harmony {
        chat.messages.iter_mut().for_each(think_aloud);
    }
    Ok(chat)
}

/// Some templates look for a tool under `function`, or fail on one that lacks a field.
fn complete(tool: &mut Value, format: CallFormat) {
    use CallFormat::{Gemma, Harmony, MistralList, Xml};
    if matches!(format, MistralList | Gemma | Harmony) && tool.get("name").is_some() {
        *tool = json!({"type": "function", "function": tool.take()});
    }
    let Some(Value::Object(function)) = tool.get_mut("function") else { return };
    function.retain(|_, value| !value.is_null());
    match format {
        Harmony => _ = function.entry("description").or_insert("".into()),
        Xml => _ = function.entry("parameters").or_insert(json!({"properties": {}})),
        _ => {}
    }
}

/// Every template takes a string. Some pass over anything else in silence.
fn flatten_content(message: &mut Message) {
    fn text_of(part: &Value) -> Option<&str> {
        part["text"].as_str().filter(|_| part["type"] == "text")
    }
    let content = message.content.as_ref().unwrap_or(&Value::Null);
    let parts = content.as_array().and_then(|parts| parts.iter().map(text_of).collect());
    let text = match (content, parts) {
        (Value::String(_), _) => return,
        (Value::Null, _) => String::new(),
        (_, Some::<Vec<_>>(parts)) if !parts.is_empty() => parts.join("\n"),
        _ if message.role == "tool" => content.to_string(),
        _ => return,
    };
    message.content = Some(text.into());
}

/// Templates have room for one opening message of instructions.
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

pub(super) fn instructs(message: &Message) -> bool {
    matches!(&*message.role, "system" | "developer")
}

/// For a template that refuses any instructions but the first message's, or passes over them. Those
/// that open the chat become one message, and later ones part of the user's turn beside them.
pub(super) fn fold_instructions(messages: Vec<Message>) -> Vec<Message> {
    let (mut folded, mut follows_instructions) = (Vec::<Message>::new(), false);
    for mut message in messages {
        let is_instruction = instructs(&message);
        if is_instruction && let Some(last) = folded.last() {
            message.role = if instructs(last) { last.role.clone() } else { "user".into() };
        }
        let may_join =
            std::mem::replace(&mut follows_instructions, is_instruction) | is_instruction;
        let last = folded.last_mut().filter(|last| may_join && last.role == message.role);
        match (last.and_then(|last| last.content.as_mut()), message.text()) {
            (Some(Value::String(before)), Some(text)) => before.extend(["\n\n", text]),
            _ => folded.push(message),
        }
    }
    folded
}

/// Gives each call an id and an object of arguments, and each result its call's id and name.
fn link_calls(messages: &mut [Message], format: CallFormat) -> Result<(), TextError> {
    let is_picky = matches!(format, CallFormat::MistralList | CallFormat::Mistral);
    let fitted = |id: &str| match is_picky && !calls::has_id_shape(id) {
        true => calls::id_from(id.bytes().map(u64::from)),
        false => id.to_owned(),
    };
    let mut unanswered = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        if let Some(listed) = message.fields.get("tool_calls") {
            let rejected = |cause| TextError::Request {
                cause: format!("a tool call in message {} {cause}", index + 1),
            };
            unanswered = read_calls(listed, index).map_err(rejected)?;
            unanswered.iter_mut().for_each(|call| call.id = fitted(&call.id));
            message.set_tool_calls(&unanswered);
        } else if message.role == "tool" {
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
    Ok(())
}

fn read_calls(listed: &Value, message: usize) -> Result<Vec<ToolCall>, &'static str> {
    const NO_OBJECT: &str = "has `arguments` that are not a JSON object";
    let read = |(index, call): (usize, &Value)| {
        let function = call.get("function").unwrap_or(call);
        let name = function["name"].as_str().ok_or("has no `name`")?;
        let arguments = match &function["arguments"] {
            Value::Object(arguments) => arguments.clone(),
            Value::Null => Map::new(),
            Value::String(text) if text.trim().is_empty() => Map::new(),
            Value::String(text) => serde_json::from_str(text).map_err(|_| NO_OBJECT)?,
            _ => return Err(NO_OBJECT),
        };
        let made_up = || calls::id_from([message as u64, index as u64]);
        let id = call["id"].as_str().map_or_else(made_up, str::to_owned);
        Ok(ToolCall::new(id, name, arguments.into()))
    };
    match listed {
        Value::Null => Ok(Vec::new()),
        Value::Array(calls) => calls.iter().enumerate().map(read).collect(),
        _ => Err("is not in a list"),
    }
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

/// gpt-oss's template takes the text before a call for thinking, and refuses a turn with both.
fn think_aloud(message: &mut Message) {
    if !message.fields.contains_key("tool_calls") || message.text().is_none_or(str::is_empty) {
        return;
    }
    let said = message.content.replace("".into());
    let thoughts =
        ["reasoning_content", "thinking", "reasoning"].map(|it| message.fields.remove(it));
    let thought = thoughts.iter().flatten().find_map(Value::as_str);
    let texts: Vec<_> = thought.into_iter().chain(said.as_ref().and_then(Value::as_str)).collect();
    message.fields.insert("thinking".into(), texts.join("\n\n").into());
}
