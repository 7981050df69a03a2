//! A conversation's settings as one value, which a prompt takes with it when it has to wait.

use std::sync::Arc;

use ganglion_text::{Message, Sampling};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Conversation, Grammar, Priority};

/// All that shapes a reply, apart from the history. This is also how they are saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplySettings {
    pub sampling: Sampling,
    pub variables: Map<String, Value>,
    pub tools: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thinking: Option<bool>,
    pub max_tokens: Option<usize>,
    pub stops: Vec<String>,
    pub ignore_end: bool,
    pub priority: Priority,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grammar: Option<ganglion_text::Grammar>,
}

/// A prompt whose reply has not begun.
#[derive(Clone, Debug)]
pub(crate) struct QueuedPrompt {
    /// What it adds to the history. `None` asks for a reply to the history as it is.
    pub turn: Option<Message>,
    /// The conversation's settings at the moment when the prompt was triggered.
    pub settings: Arc<ReplySettings>,
}

impl Conversation {
    pub(crate) fn settings(&self) -> ReplySettings {
        ReplySettings {
            sampling: self.sampling,
            variables: self.variables.clone(),
            tools: self.tools.clone(),
            thinking: self.thinking,
            max_tokens: self.max_tokens,
            stops: self.stops.clone(),
            ignore_end: self.ignore_end,
            priority: self.priority,
            grammar: self.grammar.clone().map(|grammar| grammar.0),
        }
    }

    pub(crate) fn with_settings(self, settings: ReplySettings) -> Self {
        Self {
            sampling: settings.sampling,
            variables: settings.variables,
            tools: settings.tools,
            thinking: settings.thinking,
            max_tokens: settings.max_tokens,
            stops: settings.stops,
            ignore_end: settings.ignore_end,
            priority: settings.priority,
            grammar: settings.grammar.map(Grammar),
            ..self
        }
    }
}
