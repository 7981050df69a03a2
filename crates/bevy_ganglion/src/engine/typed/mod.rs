//! Replies and tool calls as Rust values.
//!
//! A type's JSON schema becomes a [`Grammar`], so the model can write nothing else, and serde reads
//! what it wrote.

mod schema;
pub(crate) mod tools;

use std::any::type_name;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{Completion, Engine, Error, ErrorKind, FinishReason, Grammar, Request, Result};
pub use tools::Tools;

impl Grammar {
    /// A grammar for JSON that deserializes as a `T`, with no unknown fields.
    ///
    /// # Errors
    ///
    /// As [`json_schema`](Self::json_schema).
    pub fn of<T: JsonSchema>() -> Result<Self> {
        Self::json_schema(&schema::of::<T>())
    }
}

impl Completion {
    /// Deserializes the answer as a `T`.
    ///
    /// # Errors
    ///
    /// If it was cut short, or is not the JSON of a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let name = type_name::<T>();
        match self.finish_reason {
            FinishReason::Cancelled => {
                let message = format!("the reply was cancelled before its `{name}` was complete");
                return Err(Error::new(ErrorKind::Cancelled, message));
            }
            FinishReason::ToolCalls => {
                return Err(Error::invalid(format!(
                    "the reply calls a tool, and is not a `{name}`"
                )));
            }
            // Half of a number would parse.
            FinishReason::Length => {
                return Err(Error::invalid(format!(
                    "the reply was cut off before its `{name}` was complete: allow more tokens, or \
                     bound the type's strings and lists"
                )));
            }
            _ => {}
        }
        let unreadable = |cause| Error::invalid(format!("the reply is not a `{name}`: {cause}"));
        serde_json::from_str(&self.text).map_err(unreadable)
    }
}

impl Engine {
    /// Asks one question, and waits for its answer as a `T`. The model does not see the type, so say
    /// in the question what its fields mean.
    ///
    /// # Errors
    ///
    /// As [`ask`](Self::ask) and [`Completion::parse`].
    pub fn ask_for<T: JsonSchema + DeserializeOwned>(
        &self,
        question: impl Into<Request>,
    ) -> Result<T> {
        self.ask(question.into().expecting::<T>()?)?.parse()
    }
}
