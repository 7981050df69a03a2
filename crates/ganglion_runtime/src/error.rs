//! What can go wrong in loading a model and in running a request.

use std::{any::Any, io, sync::Arc};

use bevy_ecs::error::BevyError;
use ganglion_plan::Bytes;
use ganglion_text::{GrammarError, Logprobs, SamplingError};
use ganglion_trace::recording::RecordingError;
use thiserror::Error;

/// Why a model could not be loaded, or a request could not go on.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no token to start from.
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
    /// A token has no embedding.
    #[error(
        "token {token} is outside the model's vocabulary of {vocab}: check that the tokenizer is the model's own"
    )]
    UnknownToken {
        /// The token.
        token: u32,
        /// The number of tokens that the model has.
        vocab: usize,
    },
    /// A draft model's or a head's tokens were asked for, and the runtime has no such thing.
    #[error("drafting with a model or a head was asked for, but the engine was loaded without one")]
    NoDraft,
    /// A request asked for the best of none, or of too many.
    #[error("best-of is {0}, but must be from 1 to {most}", most = crate::Generation::MAX_BEST_OF)]
    BestOf(usize),
    /// A request asked for the log-probabilities of too many tokens.
    #[error("logprobs is {0}, but must be from 0 to {most}", most = Logprobs::MAX_TOP)]
    Logprobs(usize),
    /// A reply could not follow its grammar.
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    /// The budget has no room for a request's matcher, or for the index of tokens that it walks.
    #[error(
        "the memory budget has no room for this request's schema or grammar: allow {short} more, or send fewer at once"
    )]
    NoRoomForGrammar {
        /// How much is lacking.
        short: Bytes,
    },
    /// The plan's pool is too small for its own context.
    #[error("the memory budget has no room for this request's KV cache: allow more memory")]
    NoRoom,
    /// The load's watcher asked for it to stop.
    #[error("loading was cancelled")]
    Cancelled,
    /// The system refused memory or a thread.
    #[error("the system refused memory that the budget allows ({0}): lower the budget")]
    Memory(Arc<io::Error>),
    /// The model's file could not be read.
    #[error("cannot read {pack}: {cause}. {}", advice_for(cause))]
    Read {
        /// The pack's name.
        pack: String,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// The model's file is refused for what it says of itself.
    #[error(transparent)]
    Model(Arc<ganglion_model::Error>),
    /// Weights do not match their checksum.
    #[error(
        "{pack} is damaged at byte {offset}, where the weights do not match their checksum: delete it and convert the model again"
    )]
    Damaged {
        /// The pack's name.
        pack: String,
        /// Where the damaged extent starts.
        offset: u64,
    },
    /// A GGUF file that runs in place is no longer as it was opened.
    #[error(
        "{file} has changed since it was loaded, and has no checksums to tell what is left of it: load it again"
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
    /// A system that was put in place of one of the engine's did something that cannot be made good.
    #[error("a policy failed: {0}")]
    Policy(String),
    /// A system that was to read the engine's world could not.
    #[error("the inspection failed: {0}")]
    Inspection(String),
    /// The routing's settings are out of range, or a policy contradicts them.
    #[error("{0}")]
    Routing(String),
    /// A policy that changes the routes was given to a replay.
    #[error(
        "the policy {0} replaces `Stage::Predict`, and a replay has only the recorded routes: \
         record a run with it, and replay that without it"
    )]
    LivePolicy(String),
    /// A policy that looks at the future was given to a live engine.
    #[error("the policy {0} needs to know the future: record a run, and replay that")]
    OfflinePolicy(String),
    /// The prompt cache's folder cannot be used.
    #[error("cannot use {folder} as a prompt cache: {cause}. Check the path, then try again")]
    PromptCache {
        /// Its path.
        folder: String,
        /// What the system said.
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
        /// The least that would do.
        least: Bytes,
    },
    /// A replay was given no size for its cache, and the recording has none.
    #[error("the recording does not say how large its cache was: give a size")]
    NoCacheSize,
}

impl Error {
    pub(crate) fn recording(cause: RecordingError) -> Self {
        Self::Recording(Arc::new(cause))
    }

    pub(crate) fn of_panic(payload: &(dyn Any + Send)) -> Self {
        Self::Policy(panic_message(payload).into())
    }

    /// The engine's own error in one that a system has returned, or else what that says.
    pub(crate) fn from_system(error: BevyError) -> Self {
        let said = || Self::Schedule(error.to_string().lines().next().unwrap_or_default().into());
        error.downcast_ref().cloned().unwrap_or_else(said)
    }

    /// For an arena that has no slot to give.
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
        _ => "Check that its storage is connected and sound, then try again",
    }
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref().copied()).unwrap_or("a panic")
}
