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

/// An editable chat history, and the settings for its replies.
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
/// Messages are never removed to fit the context. When the history leaves no room for a reply, its
/// oldest turns are left out of the prompt, except for the leading system messages.
///
/// The engine keeps a conversation's KV cache between replies, while memory allows. A clone is a
/// fork: it starts from the same history, and gets a cache of its own.
///
/// You can store it in your own save file through serde, in any format, or through reflection with the feature
/// `reflect`. That saves its messages, its settings and its unanswered prompts, but not its KV cache.
#[derive(Component, Debug, Default)]
#[cfg_attr(
    feature = "reflect",
    derive(Reflect),
    reflect(opaque, Component, Debug, Default, Serialize, Deserialize, Clone(Self::saved_copy))
)]
pub struct Conversation {
    /// The sampling settings. The default is the model's own settings, with a fixed seed.
    pub sampling: Sampling,
    /// Variables for the chat template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// Whether a reasoning model reasons before it answers. `None` uses the chat template's default.
    pub thinking: Option<bool>,
    /// The maximum number of tokens in a reply. With `None`, only the context limits it.
    pub max_tokens: Option<usize>,
    /// Stop strings. Each ends a reply, and is not included in its text.
    pub stops: Vec<String>,
    /// Whether a reply carries on past the model's end tokens.
    pub ignore_end: bool,
    /// A grammar that every reply must follow.
    pub grammar: Option<Grammar>,
    /// Its scheduling priority relative to other requests.
    pub priority: Priority,
    /// Shared with snapshots, so that taking one in a frame copies no text.
    pub(crate) messages: Arc<Vec<Message>>,
    pub(crate) waiting: VecDeque<QueuedPrompt>,
    /// The calls that still wait for their results, once the plugin has begun to keep count.
    pub(crate) open_call_ids: Option<Vec<String>>,
    pub(crate) unfinished: Option<UnfinishedReply>,
    /// Whether it was loaded from a save, and the plugin has not yet resumed it. Until then a clone is a full copy
    /// and not a fork, because reflection clones a value on its way from a save to an entity.
    pub(crate) is_from_save: bool,
    pub(crate) owner: Owner,
}

/// The plugin's reply in progress, which is not in the history yet, as a save should record it.
#[derive(Debug)]
pub(crate) enum UnfinishedReply {
    /// It must be generated again after a restore, with these settings.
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

    /// The history, for editing. The next reply recomputes the KV cache from the first change. A reply
    /// in progress is not affected.
    pub fn messages_mut(&mut self) -> &mut Vec<Turn> {
        Arc::make_mut(&mut self.messages)
    }

    /// Appends a message of any role.
    pub fn push(&mut self, turn: Turn) {
        self.messages_mut().push(turn);
    }

    /// The turns of the [`Prompt`](crate::Prompt)s that are queued behind an earlier reply. They are
    /// not in the history yet. They are saved with the conversation, but not copied to a clone.
    pub fn waiting(&self) -> impl Iterator<Item = &Turn> {
        self.waiting.iter().filter_map(|prompt| prompt.turn.as_ref())
    }

    /// Forgets the prompts that are [`waiting`](Self::waiting).
    pub fn clear_waiting(&mut self) {
        self.waiting.clear();
    }

    /// A copy for saving. Unlike a fork, it has the same KV cache and the queued prompts.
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
