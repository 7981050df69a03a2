//! Errors in loading a model and in running a request.

use std::{any::Any, io, sync::Arc};

use bevy_ecs::error::BevyError;
use ganglion_plan::Bytes;
use ganglion_text::{GrammarError, Logprobs, SamplingError};
use ganglion_trace::recording::RecordingError;
use thiserror::Error;

/// Why a model could not be loaded, or a request failed.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
pub enum Error {
    /// The prompt has no tokens.
    #[error("the prompt is empty: it has 0 tokens, and needs at least 1")]
    EmptyPrompt,
    /// The prompt does not fit the context.
    #[error(
        "the prompt has {tokens} tokens, but the context holds {context}, reply included: shorten the prompt, or allow a longer context or more memory"
    )]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// The length of the context.
        context: usize,
    },
    /// A token id is outside the model's vocabulary.
    #[error(
        "token {token} is outside the model's vocabulary of {vocab}: check that the tokenizer is the model's own"
    )]
    UnknownToken {
        /// The token.
        token: u32,
        /// The number of tokens that the model has.
        vocab: usize,
    },
    /// A request asked for a draft model or an MTP head, but the runtime was loaded without one.
    #[error("the request needs a draft model or MTP head, but the engine was loaded without one")]
    NoDraft,
    /// A request's best-of-N count is zero or too large.
    #[error("best-of is {0}, but must be from 1 to {most}", most = crate::Generation::MAX_BEST_OF)]
    BestOf(usize),
    /// A request asked for the log-probabilities of too many tokens.
    #[error("logprobs is {0}, but must be from 0 to {most}", most = Logprobs::MAX_TOP)]
    Logprobs(usize),
    /// A reply could not follow its grammar.
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    /// The memory budget has no room for a request's grammar matcher, or for the token index that it uses.
    #[error(
        "the memory budget has no room for this request's schema or grammar: allow {short} more, or send fewer such requests at once"
    )]
    NoRoomForGrammar {
        /// How much more memory is needed.
        short: Bytes,
    },
    /// The request's KV cache does not fit, even with the whole memory pool to itself.
    #[error("the memory budget has no room for this request's KV cache: allow more memory")]
    NoRoom,
    /// Loading was cancelled by its progress callback.
    #[error("loading was cancelled")]
    Cancelled,
    /// The operating system could not provide memory or a thread.
    #[error("the system refused memory that the budget allows ({0}): lower the budget")]
    Memory(Arc<io::Error>),
    /// The model's file could not be read.
    #[error("cannot read {pack}: {cause}. {}", advice_for(cause))]
    Read {
        /// The pack's name.
        pack: String,
        /// The underlying I/O error.
        cause: Arc<io::Error>,
    },
    /// The model's file has invalid or unsupported metadata.
    #[error(transparent)]
    Model(Arc<ganglion_model::Error>),
    /// Weights do not match their checksum.
    #[error(
        "{pack} is damaged at byte {offset}, where the weights do not match their checksum: delete it and convert the model again"
    )]
    Damaged {
        /// The pack's name.
        pack: String,
        /// The byte offset at which the corrupt extent starts.
        offset: u64,
    },
    /// A GGUF file that runs in place was modified after it was opened.
    #[error(
        "{file} has changed since it was loaded, and has no checksums to show which weights are still valid: load it again"
    )]
    Changed {
        /// The file's name.
        file: String,
    },
    /// The model's arithmetic gave a number that is not finite.
    #[error("the model computed a value that is not finite: its weights are probably damaged")]
    NotFinite,
    /// No token could be chosen.
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    /// The schedule has a cycle, or systems whose order is ambiguous.
    #[error("the engine's schedule is invalid: {0}")]
    Schedule(String),
    /// A policy's system failed, panicked, or left the step in an invalid state.
    #[error("a policy failed: {0}")]
    Policy(String),
    /// A system that was inspecting the engine's world failed.
    #[error("the inspection failed: {0}")]
    Inspection(String),
    /// A routing setting is out of range, or a policy conflicts with sticky routing.
    #[error("{0}")]
    Routing(String),
    /// A policy that changes the routes was given to a replay.
    #[error(
        "the policy {0} replaces `Stage::Predict`, but a replay can only use the recorded routes: \
         record a run with this policy, then replay that recording without it"
    )]
    LivePolicy(String),
    /// A policy that needs to know future accesses was given to a live engine.
    #[error("the policy {0} needs to know future accesses: use it to replay a recording")]
    OfflinePolicy(String),
    /// The prompt cache's folder cannot be used.
    #[error("cannot use {folder} as a prompt cache: {cause}. Check the path, then try again")]
    PromptCache {
        /// The folder's path.
        folder: String,
        /// The underlying I/O error.
        cause: Arc<io::Error>,
    },
    /// A recording could not be written.
    #[error(transparent)]
    Recording(Arc<RecordingError>),
    /// A replay's cache cannot hold a cluster of each size.
    #[error("a cache of {bytes} is too small: this model's clusters need at least {least}")]
    CacheTooSmall {
        /// The size that was asked for.
        bytes: Bytes,
        /// The minimum size.
        least: Bytes,
    },
    /// A replay was given no size for its cache, and the recording has none.
    #[error("the recording does not say how large its cache was: specify a cache size")]
    NoCacheSize,
}

impl Error {
    pub(crate) fn recording(cause: RecordingError) -> Self {
        Self::Recording(Arc::new(cause))
    }

    pub(crate) fn of_panic(payload: &(dyn Any + Send)) -> Self {
        Self::Policy(panic_message(payload).into())
    }

    /// Extracts the engine's own error from one that a system returned, or else wraps its message.
    pub(crate) fn from_system(error: BevyError) -> Self {
        let said = || Self::Schedule(error.to_string().lines().next().unwrap_or_default().into());
        error.downcast_ref().cloned().unwrap_or_else(said)
    }

    /// The error for an arena that cannot provide a slot.
    pub(crate) fn out_of_memory() -> Self {
        Self::memory(io::ErrorKind::OutOfMemory.into())
    }

    pub(crate) fn memory(cause: io::Error) -> Self {
        Self::Memory(Arc::new(cause))
    }
}

fn advice_for(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => "Download, copy or convert it again",
        _ => "Check that its storage is connected and working, then try again",
    }
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref().copied()).unwrap_or("a panic")
}
