//! `continue_final_message`: leaving the last message open for the reply to continue.
//!
//! As in `transformers`, a tag is put where the message ends, and the prompt is cut at that tag.

use serde_json::Value;

use super::{Chat, Message, THOUGHT_FIELDS};
use crate::TextError;
use crate::template::Quoted;

/// The trailing space reveals whether the template trims the message.
const TAG: &str = "END_OF_THE_OPEN_MESSAGE ";

impl Chat {
    /// Sets how the prompt ends, from the JSON keys `add_generation_prompt` and
    /// `continue_final_message`.
    ///
    /// `continue_final_message` is a boolean or the name of the field to continue: `content` or
    /// `reasoning_content`. With `reasoning_content`, the last message's content is removed.
    ///
    /// # Errors
    ///
    /// [`TextError::Request`], if both keys are true or `continue_final_message` has any other
    /// value.
    pub fn set_ending(
        &mut self,
        add_generation_prompt: Option<bool>,
        continue_final_message: Option<&Value>,
    ) -> Result<(), TextError> {
        self.continue_final_message = match continue_final_message {
            None | Some(Value::Null) => false,
            Some(&Value::Bool(continues)) => continues,
            Some(field) if field == "content" => true,
            Some(field) if THOUGHT_FIELDS.iter().any(|name| field == name) => {
                self.messages.last_mut().into_iter().for_each(|last| last.content = None);
                true
            }
            Some(_) => return Err(refuse("must be a boolean, `content` or `reasoning_content`")),
        };
        if self.continue_final_message && add_generation_prompt == Some(true) {
            return Err(refuse("and `add_generation_prompt` cannot both be true"));
        }
        self.add_generation_prompt = add_generation_prompt.unwrap_or(!self.continue_final_message);
        Ok(())
    }

    /// Whether the prompt ends by opening a new turn of the assistant's.
    pub(crate) fn opens_turn(&self) -> bool {
        self.add_generation_prompt && !self.continue_final_message
    }
}

/// Tags the end of the last message's text, or of its reasoning if it has no text.
pub(crate) fn tag_end(messages: &mut [Message]) -> Result<(), TextError> {
    let last = messages.last_mut().ok_or_else(|| refuse("needs a message to continue"))?;
    if last.fields.get("tool_calls").and_then(Value::as_array).is_some_and(|it| !it.is_empty()) {
        return Err(refuse("cannot continue a message that has `tool_calls`"));
    }
    let mut ends: Vec<_> = last.content.iter_mut().filter_map(last_string).collect();
    if ends.is_empty() {
        let thoughts = last.fields.iter_mut().filter(|it| THOUGHT_FIELDS.contains(&it.0.as_str()));
        ends.extend(thoughts.filter_map(|(_, thought)| last_string(thought)));
    }
    if ends.is_empty() {
        return Err(refuse("needs a last message that has `content` or `reasoning_content`"));
    }
    ends.into_iter().for_each(|text| *text += TAG);
    Ok(())
}

/// Ends a prompt where [`tag_end`] put its tag.
pub(crate) fn cut_at_tag(mut prompt: Quoted) -> Result<Quoted, TextError> {
    let at = prompt.text.rfind(TAG.trim_end()).ok_or_else(|| {
        refuse("cannot be used here: the chat template omits the end of the last message")
    })?;
    let (before, tag) = prompt.text.split_at(at);
    let len = if tag.starts_with(TAG) { at } else { before.trim_end().len() };
    prompt.text.truncate(len);
    prompt.offsets.retain(|&offset| offset < len);
    Ok(prompt)
}

/// The string with which some content ends.
fn last_string(content: &mut Value) -> Option<&mut String> {
    match content {
        Value::String(text) => Some(text),
        Value::Array(parts) => parts.iter_mut().rev().find_map(last_string),
        Value::Object(part) => {
            let keys = ["text", "refusal", "thinking", "reasoning"];
            part.iter_mut()
                .filter(|it| keys.contains(&it.0.as_str()))
                .find_map(|it| last_string(it.1))
        }
        _ => None,
    }
}

fn refuse(problem: &str) -> TextError {
    TextError::Request { cause: format!("`continue_final_message` {problem}") }
}
