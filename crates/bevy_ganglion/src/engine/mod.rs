//! A model that answers requests, inside a budget, behind blocking calls.
//!
//! A [`builder`] describes the engine, and works out what it asks of the budget. [`prepared`] starts
//! the runtime on a [`thread`] of its own, and returns the [`handle`] to it. From then on each
//! [`request`] is tokenized by its caller and sent to that thread, and its [`reply`] comes back
//! through a channel. A [`conversation`] is a history to make requests from, and can be [`saved`].
//! An [`embedding`] and a [`choice`] read the model's outputs for a prompt, and write nothing.

pub(crate) mod builder;
pub(crate) mod choice;
pub(crate) mod conversation;
pub(crate) mod embedding;
mod grammar;
mod handle;
pub(crate) mod lifecycle;
pub(crate) mod prepared;
pub(crate) mod reply;
mod request;
mod saved;
pub(crate) mod thread;
mod tokenizer;
#[cfg(feature = "typed")]
pub(crate) mod typed;

pub use builder::{
    Dense, EngineBuilder,
    info::{MemoryNeeds, ModelInfo, Sparsity},
    plan::Plan,
    progress::{ConversionStage, Progress},
    source::ModelSource,
};
pub use choice::Choice;
pub use conversation::{Conversation, Turn};
pub use embedding::{Embedding, PendingEmbeddings};
pub use grammar::Grammar;
pub use handle::Engine;
pub use prepared::PreparedEngine;
pub use reply::{Completion, Logits, Piece, Reply, ReplyStream, Scores};
pub use request::Request;
pub use saved::{Restored, RestoredCache};
pub use tokenizer::Tokenizer;
