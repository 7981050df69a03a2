//! A conversation's settings as one value, which a prompt takes with it when it has to wait.

use std::sync::Arc;

use ganglion_text::{Message, Sampling};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Conversation, Grammar, Priority, ToolChoice};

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
    /// Only a prompt can set this; a conversation's is always `Auto`.
    #[serde(default, skip_serializing_if = "ToolChoice::is_auto")]
    pub tool_choice: ToolChoice,
    /// The settings that the prompt overrode.
    #[serde(skip)]
    pub overrides: Overrides,
}

/// Where a prompt departs from its conversation's settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub sampling: Option<Sampling>,
    pub max_tokens: Option<usize>,
    pub thinking: Option<bool>,
    /// In addition to the conversation's, unless there is a `grammar`, which those could cut short.
    pub stops: Vec<String>,
    pub grammar: Option<ganglion_text::Grammar>,
    pub priority: Option<Priority>,
    pub tool_choice: ToolChoice,
}

impl Overrides {
    /// Fills unset overrides from an `earlier` prompt's, except for the tool choice.
    pub fn after(self, earlier: &Self) -> Self {
        Self {
            sampling: self.sampling.or(earlier.sampling),
            max_tokens: self.max_tokens.or(earlier.max_tokens),
            thinking: self.thinking.or(earlier.thinking),
            stops: [&earlier.stops[..], &self.stops].concat(),
            grammar: self.grammar.or_else(|| earlier.grammar.clone()),
            priority: self.priority.or(earlier.priority),
            tool_choice: self.tool_choice,
        }
    }

    /// Applies these overrides to a conversation's `usual` settings.
    pub fn over(self, usual: ReplySettings) -> ReplySettings {
        let usual_stops = if self.grammar.is_some() { &[][..] } else { &usual.stops };
        ReplySettings {
            sampling: self.sampling.unwrap_or(usual.sampling),
            max_tokens: self.max_tokens.or(usual.max_tokens),
            thinking: self.thinking.or(usual.thinking),
            stops: [usual_stops, &self.stops].concat(),
            grammar: self.grammar.clone().or(usual.grammar),
            priority: self.priority.unwrap_or(usual.priority),
            tool_choice: self.tool_choice.clone(),
            overrides: self,
            ..usual
        }
    }

    /// Where a saved prompt's `own` settings differ from its conversation's.
    pub fn between(own: &ReplySettings, usual: &ReplySettings) -> Self {
        Self {
            sampling: Some(own.sampling).filter(|&it| it != usual.sampling),
            max_tokens: own.max_tokens.filter(|&it| Some(it) != usual.max_tokens),
            thinking: own.thinking.filter(|&it| Some(it) != usual.thinking),
            stops: own.stops.iter().filter(|it| !usual.stops.contains(it)).cloned().collect(),
            grammar: own.grammar.clone().filter(|it| Some(it) != usual.grammar.as_ref()),
            priority: Some(own.priority).filter(|&it| it != usual.priority),
            tool_choice: own.tool_choice.clone(),
        }
    }
}

/// A prompt whose reply has not begun.
#[derive(Clone, Debug)]
pub(crate) struct QueuedPrompt {
    /// What it adds to the history. `None` asks for a reply to the history as it is.
    pub turn: Option<Message>,
    /// Its own settings, over the conversation's at the moment when it was triggered.
    pub settings: Arc<ReplySettings>,
}

impl QueuedPrompt {
    /// The same prompt for a conversation with other settings.
    pub fn rebased(self, usual: ReplySettings) -> Self {
        Self { settings: Arc::new(self.settings.overrides.clone().over(usual)), ..self }
    }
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
            tool_choice: ToolChoice::Auto,
            overrides: Overrides::default(),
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
