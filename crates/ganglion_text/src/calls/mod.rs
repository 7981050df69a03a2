//! Tools, calls of them, and the ways in which model families write a call.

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
    /// What the result refers to. A reply's calls get nine letters and digits, which any template
    /// accepts.
    pub id: String,
    /// Which tool. Unless a grammar held it, the model may have made the name up.
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
}

impl ToolCall {
    /// A call, such as one for a history that the model did not write.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> Self {
        Self { id: id.into(), name: name.into(), arguments }
    }

    /// As it stands in a message's `tool_calls`.
    pub(crate) fn to_json(&self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        json!({"id": self.id, "type": "function", "function": function})
    }
}

/// Whether a reply calls tools.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It is not told of the tools.
    None,
    /// It calls one or more.
    Required,
    /// It calls this one, once.
    Named(String),
}

impl ToolChoice {
    /// Whether it is the default.
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }

    /// Whether the reply has to be a call.
    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

const ID_LEN: usize = 9;

/// An id that depends on `words` alone. Mistral's templates take no other shape.
pub(crate) fn id_from(words: impl IntoIterator<Item = u64>) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let base = DIGITS.len() as u64;
    let rests = std::iter::successors(Some(hash(words)), |rest| Some(rest / base));
    rests.take(ID_LEN).map(|rest| char::from(DIGITS[(rest % base) as usize])).collect()
}

pub(crate) fn has_id_shape(id: &str) -> bool {
    id.len() == ID_LEN && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
