//! What an app triggers, and what it observes.

use std::path::PathBuf;

use bevy_ecs::prelude::*;

#[cfg(doc)]
use crate::{AskExt, LanguageModel, Prompt};
use crate::{Bytes, Choice, Completion, Embedding, Error, RestoredCache, Result, ToolCall, Turn};

/// Trigger this to stop a conversation's current reply. The partial reply stays in the history, and
/// [`waiting`](crate::Conversation::waiting) prompts are still answered.
#[derive(EntityEvent, Clone, Copy, Debug)]
pub struct StopReply {
    /// The conversation.
    pub entity: Entity,
}

/// Trigger this to save a conversation's current state to a file. [`ConversationSaved`] reports the result.
///
/// A reply in progress is saved as an unanswered prompt, and starts again after a restore.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct SaveConversation {
    /// The conversation.
    pub entity: Entity,
    /// The file to write.
    pub path: PathBuf,
    pub(super) has_cache: bool,
}

impl SaveConversation {
    /// Saves `entity` to `path`, with its KV cache.
    pub fn new(entity: Entity, path: impl Into<PathBuf>) -> Self {
        Self { entity, path: path.into(), has_cache: true }
    }

    /// Leaves the KV cache out, so the file is about the size of the text.
    #[must_use]
    pub fn without_cache(self) -> Self {
        Self { has_cache: false, ..self }
    }
}

/// Trigger this to replace a conversation with a saved one. [`ConversationRestored`] reports the result.
///
/// It stops any reply in progress. Later prompts and saves wait, and apply to the restored
/// conversation. If the file cannot be read, the old conversation stays, and they apply to that.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct RestoreConversation {
    /// The conversation.
    pub entity: Entity,
    /// The file to read.
    pub path: PathBuf,
    pub(super) is_cache_only: bool,
}

impl RestoreConversation {
    /// Restores `entity` from `path`.
    pub fn new(entity: Entity, path: impl Into<PathBuf>) -> Self {
        Self { entity, path: path.into(), is_cache_only: false }
    }

    /// Takes [only the KV cache](crate::Engine::restore_cache), and leaves the conversation and any
    /// reply as they are.
    #[must_use]
    pub fn cache_only(self) -> Self {
        Self { is_cache_only: true, ..self }
    }
}

/// The text that has been added to a reply's answer since the last frame.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ReplyText {
    /// The conversation.
    pub entity: Entity,
    /// One or more whole characters.
    pub text: String,
}

/// The text that has been added to a reply's reasoning since the last frame.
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
/// This is triggered once the reply is in the history, just before [`ReplyFinished`]. After a restore
/// it is triggered again for exactly those calls that had no result when the conversation was saved.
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

/// A prompt or [a question](AskExt) failed, either at once or partway through its reply.
///
/// Any text that was generated stays in the history. If there was none, the prompt's turn is removed
/// from the history, so that it cannot make later prompts fail too, and is returned in this event.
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
    /// After an error, any existing file is unchanged.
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
    /// Whether the KV cache was restored. After an error, the conversation is unchanged.
    pub result: Result<RestoredCache>,
}

/// The outcome of [`AskExt::choose`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Chosen {
    /// The entity that was spawned for the question.
    pub entity: Entity,
    /// The likeliest option.
    pub option: String,
    /// Its index, and each option's probability.
    pub choice: Choice,
}

/// The outcome of [`AskExt::embed`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Embedded {
    /// The entity that was spawned for the question.
    pub entity: Entity,
    /// One for each text, in order, and all from one model.
    pub embeddings: Vec<Embedding>,
}

/// The outcome of [`AskExt::inspect`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Inspected<T: Send + Sync + 'static> {
    /// The entity that was spawned for the question.
    pub entity: Entity,
    /// What the system returned.
    pub value: T,
}

/// A model is ready.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ModelLoaded {
    /// The entity with the [`LanguageModel`], or [the default model's](crate::Ganglion::entity).
    pub entity: Entity,
    /// Messages for the user about fallbacks that were taken, as in [`Engine::notices`](crate::Engine::notices).
    pub notices: Vec<String>,
}

/// A model could not be loaded. Its prompts fail with the same error, unless an observer of this
/// starts another load.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ModelFailed {
    /// As in [`ModelLoaded`].
    pub entity: Entity,
    /// What went wrong.
    pub error: Error,
}

/// A [`LanguageModel::unload`] is complete, and the memory has been returned to the operating system.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ModelUnloaded {
    /// As in [`ModelLoaded`].
    pub entity: Entity,
}

/// Trigger this when the operating system warns that memory is low, since Bevy does not forward that warning.
///
/// Each model then [lowers its budget](crate::Engine::shed_memory), and reports it in a [`BudgetChanged`].
#[derive(Event, Clone, Copy, Debug, Default)]
pub struct MemoryWarning;

/// The outcome of a [`LanguageModel::set_memory`] or a [`MemoryWarning`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct BudgetChanged {
    /// As in [`ModelLoaded`].
    pub entity: Entity,
    /// The new budget, or the error that left the old one in place.
    pub result: Result<Bytes>,
}
