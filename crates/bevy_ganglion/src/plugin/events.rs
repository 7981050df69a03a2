//! What an app triggers, and what it observes.

use std::path::PathBuf;

use bevy_ecs::prelude::*;

use crate::{Bytes, Completion, Error, RestoredCache, Result, ToolCall, Turn};

/// Asks a [`Conversation`](crate::Conversation) for a reply.
///
/// The reply comes as [`ReplyText`]s, and then one [`ReplyFinished`] or [`ReplyFailed`]. A prompt
/// may be sent at any time. It waits for the model to load, and for the conversation's earlier
/// replies, and its turn joins the history when those have ended. It is answered with the settings
/// that the conversation had when it was triggered.
///
/// The results of one turn's calls get one reply between them, once the last has been sent.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// The conversation.
    pub entity: Entity,
    /// What to add to the history first, if anything.
    pub turn: Option<Turn>,
}

impl Prompt {
    /// Adds what the user says, and asks for the reply.
    pub fn user(entity: Entity, text: impl Into<String>) -> Self {
        Self::new(entity, Turn::user(text))
    }

    /// Adds what came of a call, and asks for the reply if no other call lacks its result.
    pub fn tool(entity: Entity, call: &ToolCall, result: impl Into<String>) -> Self {
        Self::new(entity, Turn::tool(&call.id, result))
    }

    /// Adds a message of any role, and asks for the reply.
    pub fn new(entity: Entity, turn: Turn) -> Self {
        Self { entity, turn: Some(turn) }
    }

    /// Asks for a reply to the history as it is.
    pub fn as_is(entity: Entity) -> Self {
        Self { entity, turn: None }
    }
}

/// Ends a conversation's reply early. It stays in the history as far as it went, and prompts that
/// are [`waiting`](crate::Conversation::waiting) are still answered.
#[derive(EntityEvent, Clone, Copy, Debug)]
pub struct StopReply {
    /// The conversation.
    pub entity: Entity,
}

/// Saves a conversation as it is now, and is answered by [`ConversationSaved`].
///
/// A reply that is under way is saved as still to be given, and starts again after a restore.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct SaveConversation {
    /// The conversation.
    pub entity: Entity,
    /// The file to write.
    pub path: PathBuf,
}

impl SaveConversation {
    /// Saves `entity` to `path`.
    pub fn new(entity: Entity, path: impl Into<PathBuf>) -> Self {
        Self { entity, path: path.into() }
    }
}

/// Replaces a conversation with a saved one, and is answered by [`ConversationRestored`].
///
/// It stops any reply. Prompts and saves that follow it wait, and apply to the restored
/// conversation; or to the old one, which stays if the file cannot be read.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct RestoreConversation {
    /// The conversation.
    pub entity: Entity,
    /// The file to read.
    pub path: PathBuf,
}

impl RestoreConversation {
    /// Restores `entity` from `path`.
    pub fn new(entity: Entity, path: impl Into<PathBuf>) -> Self {
        Self { entity, path: path.into() }
    }
}

/// What a reply's answer has gained since the last frame.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ReplyText {
    /// The conversation.
    pub entity: Entity,
    /// One or more whole characters.
    pub text: String,
}

/// What the model has thought since the last frame.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ReplyThinking {
    /// The conversation.
    pub entity: Entity,
    /// One or more whole characters.
    pub text: String,
}

/// The model has called one of a conversation's tools. Answer with [`Prompt::tool`], at once or
/// in any later frame.
///
/// It comes once the reply is in the history, just before [`ReplyFinished`]. A call that has no
/// answer when its conversation is saved comes again after a restore, and no other does.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ToolCalled {
    /// The conversation.
    pub entity: Entity,
    /// The tool and its arguments.
    pub call: ToolCall,
}

/// A reply has ended or been stopped, and is now the last message of the history.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ReplyFinished {
    /// The conversation.
    pub entity: Entity,
    /// All of the reply, and why it ended.
    pub completion: Completion,
}

/// A prompt could not be answered, or not to the end.
///
/// Any text that had come stays in the history. If there was none, the prompt's turn is taken out
/// again, so that it cannot spoil later prompts, and is handed back here.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ReplyFailed {
    /// The conversation.
    pub entity: Entity,
    /// What went wrong.
    pub error: Error,
    /// The prompt's turn, if it is not in the history.
    pub turn: Option<Turn>,
}

/// The outcome of a [`SaveConversation`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ConversationSaved {
    /// The conversation, which may have been despawned since.
    pub entity: Entity,
    /// The file.
    pub path: PathBuf,
    /// After an error, any old file is as it was.
    pub result: Result<()>,
}

/// The outcome of a [`RestoreConversation`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ConversationRestored {
    /// The conversation.
    pub entity: Entity,
    /// The file.
    pub path: PathBuf,
    /// What became of the KV cache. After an error, the conversation is as it was.
    pub result: Result<RestoredCache>,
}

/// The model is ready.
#[derive(Event, Clone, Debug)]
#[non_exhaustive]
pub struct ModelLoaded {
    /// Slower or plainer ways that had to be taken, as lines for the user.
    pub notices: Vec<String>,
}

/// The model could not be loaded. Every prompt fails with the same error.
#[derive(Event, Clone, Debug)]
#[non_exhaustive]
pub struct ModelFailed {
    /// What went wrong.
    pub error: Error,
}

/// The outcome of a [`Ganglion::set_memory`](crate::Ganglion::set_memory).
#[derive(Event, Clone, Debug)]
#[non_exhaustive]
pub struct BudgetChanged {
    /// The budget that now holds, or why the old one stays.
    pub result: Result<Bytes>,
}
