//! The event that asks a conversation for a reply, and the settings that it can bring.

use std::any::TypeId;

use bevy_ecs::{entity::Entity, event::EntityEvent};

use super::live_reply::ReplyTypes;
use crate::{
    Error, Grammar, Priority, Result, Sampling, ToolCall, ToolChoice, Turn,
    engine::conversation::Overrides,
};
#[cfg(doc)]
use crate::{ReplyFailed, ReplyFinished, ReplyText};

/// Asks a [`Conversation`](crate::Conversation) for a reply.
///
/// The reply arrives as [`ReplyText`] events, followed by one [`ReplyFinished`] or [`ReplyFailed`]. You
/// can trigger a prompt at any time. It waits for the model to load and for the conversation's earlier
/// replies, and its turn joins the history when those replies have ended. It uses the settings that the
/// conversation had when it was triggered, except for those that its `with_` methods override.
///
/// When a turn makes several tool calls, their results get a single reply, once the last has been sent.
/// That reply inherits the overrides of the prompt that led to the calls, except for its tool choice.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// The conversation.
    pub entity: Entity,
    /// What to add to the history first, if anything.
    pub turn: Option<Turn>,
    overrides: Overrides,
    /// The type that it expects, and its name.
    pub(super) reply_type: Option<(TypeId, &'static str)>,
}

impl Prompt {
    /// Adds what the user says, and asks for the reply.
    pub fn user(entity: Entity, text: impl Into<String>) -> Self {
        Self::new(entity, Turn::user(text))
    }

    /// Adds the result of a tool call, and asks for the reply if no other call still needs its result.
    pub fn tool(entity: Entity, call: &ToolCall, result: impl Into<String>) -> Self {
        Self::new(entity, Turn::tool(&call.id, result))
    }

    /// Adds a message of any role, and asks for the reply.
    pub fn new(entity: Entity, turn: Turn) -> Self {
        Self { turn: Some(turn), ..Self::as_is(entity) }
    }

    /// Asks for a reply to the history as it is.
    pub fn as_is(entity: Entity) -> Self {
        Self { entity, turn: None, overrides: Overrides::default(), reply_type: None }
    }

    /// Sets the sampling settings for this reply.
    #[must_use]
    pub fn with_sampling(mut self, sampling: Sampling) -> Self {
        self.overrides.sampling = Some(sampling);
        self
    }

    /// Sets the maximum number of tokens in this reply.
    #[must_use]
    pub fn with_max_tokens(mut self, tokens: usize) -> Self {
        self.overrides.max_tokens = Some(tokens);
        self
    }

    /// Sets whether a reasoning model reasons before this reply.
    #[must_use]
    pub fn with_thinking(mut self, thinks: bool) -> Self {
        self.overrides.thinking = Some(thinks);
        self
    }

    /// Adds a stop string for this reply, in addition to the conversation's.
    #[must_use]
    pub fn with_stop(mut self, text: impl Into<String>) -> Self {
        self.overrides.stops.push(text.into());
        self
    }

    /// Constrains this reply to `grammar`. The conversation's stop strings then do not apply.
    #[must_use]
    pub fn with_grammar(mut self, grammar: Grammar) -> Self {
        self.overrides.grammar = Some(grammar.0);
        self
    }

    /// Sets the scheduling priority of this reply.
    #[must_use]
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.overrides.priority = Some(priority);
        self
    }

    /// Sets whether this reply may, must or must not call the conversation's tools. Forcing a call
    /// requires the cargo feature `grammar`.
    #[must_use]
    pub fn with_tool_choice(mut self, choice: ToolChoice) -> Self {
        self.overrides.tool_choice = choice;
        self
    }

    /// Its own settings, with the grammar of any type that it expects.
    pub(super) fn overrides(&self, types: &ReplyTypes) -> Result<Overrides> {
        let Some((id, name)) = self.reply_type else { return Ok(self.overrides.clone()) };
        let unknown = || Error::invalid(format!("call `App::add_reply_type::<{name}>()` first"));
        let grammar = types.0.iter().find(|it| it.id == id).ok_or_else(unknown)?.grammar.clone()?;
        Ok(Overrides { grammar: Some(grammar.0), ..self.overrides.clone() })
    }
}
