//! What an app triggers, and what it observes.

use std::path::PathBuf;

use bevy_ecs::prelude::*;

#[cfg(doc)]
use crate::{AskExt, LanguageModel, Prompt};
use crate::{Bytes, Choice, Completion, Embedding, Error, RestoredCache, Result, ToolCall, Turn};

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

/// A prompt or [a question](AskExt) could not be answered, or not to the end.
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

/// The outcome of [`AskExt::choose`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Chosen {
    /// The question.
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
    /// The question.
    pub entity: Entity,
    /// One for each text, in order, and all from one model.
    pub embeddings: Vec<Embedding>,
}

/// The outcome of [`AskExt::inspect`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Inspected<T: Send + Sync + 'static> {
    /// The question.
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
    /// Slower or plainer ways that had to be taken, as lines for the user.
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

/// A [`LanguageModel::unload`] is complete, and the memory is back with the system.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct ModelUnloaded {
    /// As in [`ModelLoaded`].
    pub entity: Entity,
}

/// Trigger this when the system says that memory is low, which Bevy does not pass on. Each model
/// then [sheds memory](crate::Engine::shed_memory), and answers with a [`BudgetChanged`].
#[derive(Event, Clone, Copy, Debug, Default)]
pub struct MemoryWarning;

/// The outcome of a [`LanguageModel::set_memory`] or a [`MemoryWarning`].
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct BudgetChanged {
    /// As in [`ModelLoaded`].
    pub entity: Entity,
    /// The budget that now holds, or why the old one stays.
    pub result: Result<Bytes>,
}
