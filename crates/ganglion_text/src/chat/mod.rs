//! A conversation as a chat template sees it. Templates may read arbitrary fields, so only the
//! common fields are typed and the rest are kept as JSON.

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
    /// Definitions of the tools that the model may call, in the format of OpenAI's API.
    pub tools: Option<Vec<Value>>,
    /// Whether the prompt ends by opening an assistant turn. Defaults to true.
    pub add_generation_prompt: bool,
    /// Whether the reply continues the last message instead of starting a new turn. If that message
    /// has no content, its reasoning is continued. The reply contains only the new text.
    pub continue_final_message: bool,
    /// Further template variables, such as `enable_thinking` or `documents`. In a messages file
    /// these are all the other keys.
    pub variables: Map<String, Value>,
    /// A fixed time for the template's `strftime_now`, formatted in UTC. `None` uses the current
    /// local time.
    pub clock: Option<SystemTime>,
}

impl Chat {
    /// Creates a chat whose prompt ends by opening an assistant turn.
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

    /// Parses a messages file: a JSON list of messages, or an object with a `messages` key. The
    /// file may be UTF-8, or UTF-16 with a byte-order mark.
    ///
    /// # Errors
    ///
    /// [`TextError::Encoding`] for any other encoding, and [`TextError::NotAChat`] if the JSON is
    /// not a chat.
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
    /// The role: `system`, `user`, `assistant`, `tool`, or any other that the template supports.
    pub role: String,
    /// The content: a string or a list of parts. A message that only calls tools may have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Value>,
    /// The other fields, such as `tool_calls`.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Message {
    /// Creates a plain-text message with the given role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: Some(content.into().into()), fields: Map::new() }
    }

    /// Creates a system message.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// Creates a user message.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// Creates an assistant message.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Creates a message with the result of the [`ToolCall`] whose id is `call_id`.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        let mut message = Self::new("tool", content);
        message.fields.insert("tool_call_id".into(), call_id.into().into());
        message
    }

    /// Sets the message's reasoning (`reasoning_content`). An empty string changes nothing.
    #[must_use]
    pub fn with_thinking(mut self, thinking: &str) -> Self {
        if !thinking.is_empty() {
            self.fields.insert(THOUGHT_FIELDS[0].into(), thinking.into());
        }
        self
    }

    /// Sets the message's tool calls. An empty slice removes them.
    #[must_use]
    pub fn with_tool_calls(mut self, calls: &[ToolCall]) -> Self {
        self.set_tool_calls(calls);
        self
    }

    /// The content, if it is a string.
    pub fn text(&self) -> Option<&str> {
        self.content.as_ref()?.as_str()
    }

    /// The message's reasoning, if it has a `reasoning_content`, `thinking` or `reasoning` string.
    pub fn thinking(&self) -> Option<&str> {
        THOUGHT_FIELDS.iter().find_map(|&field| self.fields.get(field)?.as_str())
    }

    /// For a tool result, the id of the call that it answers.
    pub fn tool_call_id(&self) -> Option<&str> {
        self.fields.get("tool_call_id")?.as_str()
    }

    /// Removes the key if there are no calls, because templates treat even an empty list as a turn
    /// with calls.
    pub(crate) fn set_tool_calls(&mut self, calls: &[ToolCall]) {
        _ = match calls {
            [] => self.fields.shift_remove("tool_calls"),
            _ => self
                .fields
                .insert("tool_calls".into(), calls.iter().map(ToolCall::to_json).collect()),
        };
    }
}

/// A [`Chat`] rendered with the model's chat template and tokenized.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodedChat {
    /// The rendered prompt.
    pub text: String,
    /// The prompt's token ids.
    pub tokens: Vec<u32>,
}
