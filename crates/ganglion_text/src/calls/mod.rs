//! Tool definitions, tool calls, and each model family's call syntax.

mod cursor;
mod format;
pub(crate) mod glm;
pub(crate) mod section;
mod tool;
mod xml;

pub(crate) use cursor::{Cursor, Fault, GEMMA_QUOTE, Reading};
pub(crate) use format::CallFormat;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub(crate) use tool::Tool;

use crate::hash::hash;

/// A model's request that a tool be run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the tool's result refers to. Generated calls get nine letters and digits, a
    /// format that every chat template accepts.
    pub id: String,
    /// The tool's name. Unless the call was constrained by a grammar, the model may have invented
    /// it.
    pub name: String,
    /// The arguments, as a JSON object.
    pub arguments: Value,
}

impl ToolCall {
    /// Creates a call, for example to put in a chat history.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> Self {
        Self { id: id.into(), name: name.into(), arguments }
    }

    /// The call as an entry of a message's `tool_calls`.
    pub(crate) fn to_json(&self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        json!({"id": self.id, "type": "function", "function": function})
    }
}

/// Whether the model may, must or must not call tools.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The tools are left out of the prompt.
    None,
    /// The model must make one or more calls.
    Required,
    /// The model must call the named tool exactly once.
    Named(String),
}

impl ToolChoice {
    /// Whether this is [`Auto`](Self::Auto), the default.
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }

    /// Whether the reply must be a tool call.
    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

const ID_LEN: usize = 9;

/// A nine-character id hashed from `words`. Mistral's templates accept no other format.
pub(crate) fn id_from(words: impl IntoIterator<Item = u64>) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let base = DIGITS.len() as u64;
    let rests = std::iter::successors(Some(hash(words)), |rest| Some(rest / base));
    rests.take(ID_LEN).map(|rest| char::from(DIGITS[(rest % base) as usize])).collect()
}

pub(crate) fn has_id_shape(id: &str) -> bool {
    id.len() == ID_LEN && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
