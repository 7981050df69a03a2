//! A history, and the settings with which it is answered.

mod calls;
mod settings;

use std::{collections::VecDeque, sync::Arc};

use bevy_ecs::component::Component;
use ganglion_runtime::Owner;
use ganglion_text::{Message, Sampling};
use serde_json::{Map, Value};
#[cfg(feature = "reflect")]
use {
    bevy_ecs::reflect::ReflectComponent,
    bevy_reflect::{Reflect, ReflectDeserialize, ReflectSerialize, std_traits::ReflectDefault},
};

use crate::{Grammar, Priority};
pub(crate) use settings::{Overrides, QueuedPrompt, ReplySettings};

/// One [`Message`] of a [`Conversation`], under a name that Bevy's prelude leaves free.
pub type Turn = Message;

/// A history that can be edited, and the settings for its replies.
///
/// It is a component for [`GanglionPlugin`](crate::GanglionPlugin), and a plain value for
/// [`Engine::reply`](crate::Engine::reply).
///
/// ```
/// # use bevy_ganglion::prelude::*;
/// let mut smith = Conversation::new([Turn::system("You are a blacksmith. Be brief.")])
///     .with_sampling(Sampling::default().with_seed(7))
///     .with_thinking(false)
///     .with_max_tokens(64);
/// smith.push(Turn::user("What do you sell?"));
/// ```
///
/// The history is never cut. When it leaves the context no room for a reply, its oldest turns are
/// left out of the prompt, though never the system messages that it opens with.
///
/// The engine keeps a conversation's KV cache between replies, while memory allows. A clone is a
/// fork: it starts from the same history, and gets a cache of its own.
///
/// It goes into a game's own save file through serde, in any format, or through reflection with the
/// feature `reflect`. That keeps its messages, its settings and the prompts that are still to be
/// answered, and no KV cache.
#[derive(Component, Debug, Default)]
#[cfg_attr(
    feature = "reflect",
    derive(Reflect),
    reflect(opaque, Component, Debug, Default, Serialize, Deserialize, Clone(Self::saved_copy))
)]
pub struct Conversation {
    /// How tokens are chosen. The default is the model's own way, with a fixed seed.
    pub sampling: Sampling,
    /// Variables for the chat template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// Whether the model thinks before it answers, if it can. `None` leaves that to its template.
    pub thinking: Option<bool>,
    /// The most tokens in a reply. `None` is as many as the context has room for.
    pub max_tokens: Option<usize>,
    /// Strings that end a reply, and are left out of it.
    pub stops: Vec<String>,
    /// Whether a reply carries on past the model's end tokens.
    pub ignore_end: bool,
    /// The form that every reply has to take.
    pub grammar: Option<Grammar>,
    /// Its standing beside other conversations.
    pub priority: Priority,
    /// Shared with snapshots, so that taking one in a frame copies no text.
    pub(crate) messages: Arc<Vec<Message>>,
    pub(crate) waiting: VecDeque<QueuedPrompt>,
    /// The calls that still wait for their results, once the plugin has begun to keep count.
    pub(crate) open_call_ids: Option<Vec<String>>,
    pub(crate) unfinished: Option<UnfinishedReply>,
    /// Whether it comes from a save, and the plugin has yet to take it up. Until then a clone is whole
    /// and not a fork, since reflection clones a value on its way from a save to an entity.
    pub(crate) is_from_save: bool,
    pub(crate) owner: Owner,
}

/// A reply of the plugin's that is not in the history yet, as a save is to have it.
#[derive(Debug)]
pub(crate) enum UnfinishedReply {
    /// It is still to be given, with these settings.
    Owed(Arc<ReplySettings>),
    /// It has been stopped, and went this far.
    Stopped(Turn),
}

impl Conversation {
    /// A conversation that opens with these messages.
    pub fn new(messages: impl IntoIterator<Item = Turn>) -> Self {
        Self { messages: Arc::new(messages.into_iter().collect()), ..Self::default() }
    }

    /// Sets [`sampling`](Self::sampling).
    #[must_use]
    pub fn with_sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Adds to [`variables`](Self::variables).
    #[must_use]
    pub fn with_variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Adds to [`tools`](Self::tools).
    #[must_use]
    pub fn with_tool(mut self, schema: Value) -> Self {
        self.tools.push(schema);
        self
    }

    /// Sets [`thinking`](Self::thinking).
    #[must_use]
    pub fn with_thinking(self, thinks: bool) -> Self {
        Self { thinking: Some(thinks), ..self }
    }

    /// Sets [`max_tokens`](Self::max_tokens).
    #[must_use]
    pub fn with_max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Adds to [`stops`](Self::stops).
    #[must_use]
    pub fn with_stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Sets [`ignore_end`](Self::ignore_end).
    #[must_use]
    pub fn with_ignore_end(self, ignore_end: bool) -> Self {
        Self { ignore_end, ..self }
    }

    /// Sets [`grammar`](Self::grammar).
    #[must_use]
    pub fn with_grammar(self, grammar: Grammar) -> Self {
        Self { grammar: Some(grammar), ..self }
    }

    /// Sets [`priority`](Self::priority).
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// The history, oldest first.
    pub fn messages(&self) -> &[Turn] {
        &self.messages
    }

    /// The history, to edit. The next reply computes what follows the first change, and one that is
    /// under way is not affected.
    pub fn messages_mut(&mut self) -> &mut Vec<Turn> {
        Arc::make_mut(&mut self.messages)
    }

    /// Appends a message of any role.
    pub fn push(&mut self, turn: Turn) {
        self.messages_mut().push(turn);
    }

    /// The turns of the [`Prompt`](crate::Prompt)s that wait for an earlier reply to end. They are
    /// not in the history yet. They are saved with the conversation, and left out of a fork.
    pub fn waiting(&self) -> impl Iterator<Item = &Turn> {
        self.waiting.iter().filter_map(|prompt| prompt.turn.as_ref())
    }

    /// Forgets the prompts that are [`waiting`](Self::waiting).
    pub fn clear_waiting(&mut self) {
        self.waiting.clear();
    }

    /// A copy that is still the same conversation, to be saved.
    pub(crate) fn snapshot(&self) -> Self {
        let (waiting, open_call_ids) = (self.waiting.clone(), self.open_call_ids.clone());
        let mut copy = Self { waiting, open_call_ids, owner: self.owner.clone(), ..self.fork() };
        match &self.unfinished {
            Some(UnfinishedReply::Owed(settings)) => {
                copy.waiting
                    .push_front(QueuedPrompt { turn: None, settings: Arc::clone(settings) });
            }
            Some(UnfinishedReply::Stopped(said)) => copy.push_reply(said.clone()),
            None => {}
        }
        copy
    }

    /// What saving it and loading it again would give.
    fn saved_copy(&self) -> Self {
        Self { is_from_save: true, owner: Owner::default(), ..self.snapshot() }
    }

    fn fork(&self) -> Self {
        Self { messages: self.messages.clone(), ..Self::default() }.with_settings(self.settings())
    }
}

impl Clone for Conversation {
    fn clone(&self) -> Self {
        if self.is_from_save { self.saved_copy() } else { self.fork() }
    }
}
