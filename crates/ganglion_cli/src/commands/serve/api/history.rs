//! A chat completion's messages, as a chat template wants them.

use bevy_ganglion::{Chat, Message};
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::commands::serve::error::{ApiError, Result};

pub fn read_chat(fields: &Fields) -> Result<Chat> {
    fields.refuse("functions", "it is deprecated, and not supported: send `tools`")?;
    fields.refuse("audio", "this server generates only text")?;
    let messages: Vec<Message> = fields.get("messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "send at least one message"));
    }
    let mut chat = Chat::new(messages);
    for (index, message) in chat.messages.iter_mut().enumerate() {
        let checked = message.check_content();
        checked.map_err(|it| ApiError::invalid(format!("messages[{index}].content"), it))?;
        tidy(message);
    }
    read_variables(fields, &mut chat).map(|()| chat)
}

/// Drops the empty fields that clients send back from an answer: templates ask whether a field is
/// there, and not what it holds.
fn tidy(message: &mut Message) {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    message.fields.retain(|_, value| !is_empty(value));
}

/// Reads what goes to the template beside the messages and tools. As in vLLM, `chat_template_kwargs`
/// wins over a field of the same name.
fn read_variables(fields: &Fields, chat: &mut Chat) -> Result<()> {
    const NO_TEMPLATE: &str = "a request cannot replace the model's template: put it in the \
                               model's folder, as chat_template.jinja";
    fields.refuse("chat_template", NO_TEMPLATE)?;
    chat.variables = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if chat.variables.get("chat_template").is_some_and(Value::is_string) {
        return Err(ApiError::invalid("chat_template_kwargs.chat_template", NO_TEMPLATE));
    }
    if let Some(documents) = fields.get::<Vec<Map<String, Value>>>("documents")? {
        chat.variables.entry("documents").or_insert(documents.into());
    }
    let opens = chat.variables.shift_remove("add_generation_prompt").and_then(|it| it.as_bool());
    let opens = opens.or(fields.get("add_generation_prompt")?);
    let continues = chat.variables.shift_remove("continue_final_message");
    let continues = continues.or(fields.get("continue_final_message")?);
    let ending = chat.set_ending(opens, continues.as_ref());
    ending.map_err(|it| ApiError::invalid("continue_final_message", it))
}
