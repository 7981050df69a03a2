//! A client's messages and tools, as a chat template wants them.

use bevy_ganglion::{Chat, Message, ToolChoice};
use serde_json::Value;

use super::fields::Fields;
use crate::commands::serve::error::{ApiError, Result};

pub fn read_chat(fields: &Fields) -> Result<(Chat, ToolChoice)> {
    fields.refuse("functions", "it is deprecated, and not supported: send `tools`")?;
    fields.refuse("audio", "this server writes only text")?;
    let messages: Vec<Message> = fields.get("messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "there must be at least one"));
    }
    let mut chat = Chat::new(messages);
    for (index, message) in chat.messages.iter_mut().enumerate() {
        tidy(message).map_err(|it| ApiError::invalid(format!("messages[{index}].content"), it))?;
    }
    chat.variables = fields.get("chat_template_kwargs")?.unwrap_or_default();

    let mut tools: Vec<Value> = fields.get("tools")?.unwrap_or_default();
    if let Some(index) = tools.iter().position(|tool| name_of(tool).is_none()) {
        let problem = "a tool must be of the type `function`, and its `function` needs a `name`";
        return Err(ApiError::invalid(format!("tools[{index}]"), problem));
    }
    let choice = fields.get("tool_choice")?.map(|choice| choose(&choice, &mut tools));
    let choice = choice.unwrap_or(Some(ToolChoice::Auto)).ok_or_else(|| {
        let problem = "it must be `none`, `auto`, `required`, a function or `allowed_tools`";
        ApiError::invalid("tool_choice", problem)
    })?;
    let is_strict = |tool: &Value| tool["function"]["strict"] == true;
    if choice.is_forced() || tools.iter().any(is_strict) || fields.raw("response_format").is_some()
    {
        fields.count_as_grammar("tools")?;
    }
    chat.tools = Some(tools).filter(|tools| !tools.is_empty());
    Ok((chat, choice))
}

/// Makes the content a string, and drops the empty fields that clients send back from an answer:
/// templates ask whether a field is there, and not what it holds.
fn tidy(message: &mut Message) -> Result<(), String> {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    message.fields.retain(|_, value| !is_empty(value));
    let text = match message.content.take() {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            parts.iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        Some(_) => return Err("it must be a string, a list of text parts or null".to_owned()),
    };
    message.content = Some(text.into());
    Ok(())
}

fn text_of(part: &Value) -> Result<&str, String> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => {
            part[kind].as_str().ok_or_else(|| format!("a `{kind}` part needs a string `{kind}`"))
        }
        Some(kind) => Err(format!(
            "it has a part of the type `{kind}`, and this server reads only text, with no images, \
             audio or files"
        )),
        None => Err("each part must be an object with a `type`".to_owned()),
    }
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().filter(|name| !name.is_empty())
}

/// Reads `tool_choice`, and leaves only the `tools` that it allows.
fn choose(choice: &Value, tools: &mut Vec<Value>) -> Option<ToolChoice> {
    match choice.as_str().or(choice["type"].as_str())? {
        "none" => Some(ToolChoice::None),
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        "function" => Some(ToolChoice::Named(name_of(choice)?.to_owned())),
        "allowed_tools" => {
            let allowed = choice["allowed_tools"]["tools"].as_array()?;
            tools.retain(|tool| allowed.iter().any(|other| name_of(other) == name_of(tool)));
            choose(&choice["allowed_tools"]["mode"], tools)
        }
        _ => None,
    }
}
