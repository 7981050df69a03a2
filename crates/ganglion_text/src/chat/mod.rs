//! A conversation as a chat template sees it. Templates read whatever fields they like, so all but
//! the few that every template shares are kept as JSON.

mod continuing;
mod parts;

use std::time::SystemTime;

pub(crate) use continuing::{cut_at_tag, tag_end};
pub(crate) use parts::THOUGHT_FIELDS;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{TextError, ToolCall, file};

/// The input of a chat template.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "ChatFile")]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Value>>,
    /// Whether to open the assistant's turn at the end. True unless said otherwise.
    pub add_generation_prompt: bool,
    /// Whether to leave the last message open instead, so that the reply continues it. One without
    /// content is continued in its thinking. The reply holds only what is new.
    pub continue_final_message: bool,
    /// Further template variables, such as `enable_thinking` or `documents`. In a messages file
    /// these are all the other keys.
    pub variables: Map<String, Value>,
    /// A fixed time for `strftime_now`, shown in UTC. Without one it gives the local time.
    pub clock: Option<SystemTime>,
}

impl Chat {
    /// A chat that waits for the assistant's reply.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            tools: None,
            add_generation_prompt: true,
            continue_final_message: false,
            variables: Map::new(),
            clock: None,
        }
    }

    /// Reads a messages file, in any encoding that [`decode_text_file`](crate::decode_text_file)
    /// reads. It holds an object, or only the list of messages.
    ///
    /// # Errors
    ///
    /// [`TextError::Encoding`] or [`TextError::NotAChat`].
    pub fn from_json(bytes: &[u8]) -> Result<Self, TextError> {
        let text = file::decode(bytes)?;
        let chat = match text.trim_start().starts_with('[') {
            true => serde_json::from_str::<Vec<_>>(&text).map(Self::new),
            false => serde_json::from_str(&text),
        };
        let chat: Self = chat.map_err(|error| TextError::NotAChat { cause: error.to_string() })?;
        match chat.messages.iter().position(|it| it.role == "user" && it.content.is_none()) {
            Some(index) => Err(TextError::NotAChat {
                cause: format!("message {} has no `content`", index + 1),
            }),
            None => Ok(chat),
        }
    }
}

impl Default for Chat {
    fn default() -> Self {
        Self::new([])
    }
}

/// The keys of a messages file.
#[derive(Deserialize)]
struct ChatFile {
    messages: Vec<Message>,
    tools: Option<Vec<Value>>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<Value>,
    #[serde(flatten)]
    variables: Map<String, Value>,
}

impl TryFrom<ChatFile> for Chat {
    type Error = TextError;

    fn try_from(file: ChatFile) -> Result<Self, TextError> {
        let ChatFile { messages, tools, variables, .. } = file;
        let mut chat = Self { messages, tools, variables, ..Self::default() };
        chat.set_ending(file.add_generation_prompt, file.continue_final_message.as_ref())?;
        Ok(chat)
    }
}

/// One turn of a [`Chat`].
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or whatever else the template knows.
    pub role: String,
    /// A string or a list of parts. A message that only calls tools may have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Value>,
    /// The other fields, such as `tool_calls`.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: Some(content.into().into()), fields: Map::new() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// What came of the [`ToolCall`] with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        let mut message = Self::new("tool", content);
        message.fields.insert("tool_call_id".into(), call_id.into().into());
        message
    }

    /// Adds what the model thought before it spoke, unless that is nothing.
    #[must_use]
    pub fn with_thinking(mut self, thinking: &str) -> Self {
        if !thinking.is_empty() {
            self.fields.insert(THOUGHT_FIELDS[0].into(), thinking.into());
        }
        self
    }

    /// Sets the calls that the model made.
    #[must_use]
    pub fn with_tool_calls(mut self, calls: &[ToolCall]) -> Self {
        self.set_tool_calls(calls);
        self
    }

    /// The content, if it is a string.
    pub fn text(&self) -> Option<&str> {
        self.content.as_ref()?.as_str()
    }

    /// What the model thought before it spoke, if the message has that.
    pub fn thinking(&self) -> Option<&str> {
        THOUGHT_FIELDS.iter().find_map(|&field| self.fields.get(field)?.as_str())
    }

    /// The id of the call that this is the result of.
    pub fn tool_call_id(&self) -> Option<&str> {
        self.fields.get("tool_call_id")?.as_str()
    }

    /// Templates take an empty list for a turn of calls.
    pub(crate) fn set_tool_calls(&mut self, calls: &[ToolCall]) {
        _ = match calls {
            [] => self.fields.shift_remove("tool_calls"),
            _ => self
                .fields
                .insert("tool_calls".into(), calls.iter().map(ToolCall::to_json).collect()),
        };
    }
}

/// A [`Chat`] in the model's own format.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodedChat {
    /// What the template wrote.
    pub text: String,
    /// The prompt.
    pub tokens: Vec<u32>,
}
