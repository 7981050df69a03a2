//! Requests to the engine, and the updates that it sends back.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
    time::Duration,
};

use async_channel::Sender;
use bevy_ecs::prelude::*;
use ganglion_text::{
    Adjustments, Logprobs, Matcher, Pooling, ReplyParser, Sampling, StreamDecoder,
    ThinkingAndCalls, ToolCall,
};
use serde::{Deserialize, Serialize};

use crate::{Client, Error, Usage};

/// A sequence to run. It ends with one [`Update::Finished`] or [`Update::Failed`].
#[derive(Debug)]
pub struct Request {
    /// The tokens to start from. Whatever prefix they share with an earlier request is reused.
    pub prompt: Vec<u32>,
    /// What to compute from the prompt.
    pub task: Task,
    /// The channel for results. The engine blocks while it is full, and cancels the request if it is closed.
    pub updates: Sender<Update>,
    /// Cancels the request. That takes effect within a layer or, far back in a long queue, between steps.
    pub cancel: Cancel,
    /// The request's scheduling priority.
    pub priority: Priority,
    /// The conversation that this request is a turn of.
    pub owner: Option<Owner>,
    /// The server client that made the request, or `None` for the application's own.
    pub client: Option<Client>,
}

/// A request's scheduling priority. It affects when tokens arrive, never which tokens.
///
/// A request of higher priority starts first, and is preempted last when memory is short. Requests below the
/// highest running priority advance in only one step in four.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// For background work.
    Low,
    /// The default.
    #[default]
    Normal,
    /// For a reply that the user is waiting for.
    High,
}

/// Identifies a conversation. The KV cache of its last request is kept for as long as a clone of this exists
/// and memory allows.
#[derive(Clone, Debug, Default)]
pub struct Owner(Arc<()>);

impl Owner {
    pub(crate) fn downgrade(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }
}

/// What a [`Request`] is for.
#[derive(Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a request has one, and nearly all generate")]
pub enum Task {
    /// Continue the prompt, with an [`Update::Token`] for each token.
    Generate(Generation),
    /// Send an [`Update::Logits`] for each position of the prompt, from this one on.
    Score {
        /// The first position.
        from: usize,
    },
    /// Like `Score`, but with one step per position, as in decoding.
    ScoreByToken {
        /// The first position.
        from: usize,
    },
    /// Send an [`Update::Vector`] with the log-probability of each of these tokens.
    Likelihood {
        /// The continuation to score. The request's prompt must end with all but the last of these tokens.
        tokens: Vec<u32>,
    },
    /// Send an [`Update::Vector`] with the prompt's embedding, at unit length.
    Embed(Pooling),
}

/// How to continue a prompt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The maximum number of tokens to generate. With `None`, only the context limits it.
    pub max_tokens: Option<usize>,
    /// Strings that end the reply, and are left out of it.
    pub stops: Vec<String>,
    /// Whether to carry on past the model's end tokens.
    pub ignore_end: bool,
    /// How tokens become text.
    pub decoder: StreamDecoder,
    /// Splits the text into reasoning, tool calls and the answer. Stop strings are matched only in the answer.
    pub parser: ReplyParser,
    /// Where draft tokens come from. They change the speed, never the text.
    pub draft: Option<Draft>,
    /// How many candidate replies to sample, of which the likeliest is kept. If there are several, no
    /// [`Update::Token`] is sent, and all the text comes with [`Update::Finished`].
    pub best_of: Option<usize>,
    /// The grammar for constrained decoding. The reply ends when the grammar is complete.
    pub matcher: Option<Box<Matcher>>,
    /// What to add to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
    /// If set, each token comes with [`Logprobs`] for this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

impl Generation {
    /// The maximum value of [`best_of`](Self::best_of).
    pub const MAX_BEST_OF: usize = 16;

    /// Checks that every setting is in range.
    ///
    /// # Errors
    ///
    /// Returns an error for the first setting that is out of range.
    pub fn validate(&self) -> Result<(), Error> {
        self.sampling.validate()?;
        Adjustments::validate_bias(&self.bias)?;
        if let Some(top) = self.logprobs.filter(|&top| top > Logprobs::MAX_TOP) {
            return Err(Error::Logprobs(top));
        }
        let wrong = self.best_of.filter(|count| !(1..=Self::MAX_BEST_OF).contains(count));
        wrong.map_or(Ok(()), |count| Err(Error::BestOf(count)))
    }

    /// How many candidates are computed. Greedy sampling needs only one, since all would be identical.
    pub(crate) fn candidates(&self) -> usize {
        let asked = self.best_of.filter(|_| !self.sampling.is_greedy());
        asked.map_or(1, |count| count.clamp(1, Self::MAX_BEST_OF))
    }
}

/// One of the replies that a best-of-N request sampled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The seed that reproduces this reply in an ordinary request.
    pub seed: u64,
    /// The answer, without any stop string or end token.
    pub text: String,
    /// The reasoning that came before the answer.
    pub thinking: String,
    /// The tool calls in the reply.
    pub tool_calls: Vec<ToolCall>,
    /// Every generated token, including any stop string or end token. There is at least one.
    pub tokens: Vec<u32>,
    /// Why the reply ended.
    pub finish_reason: FinishReason,
    /// The mean natural log-probability of its [`tokens`](Self::tokens), from the raw logits: before any
    /// penalty, temperature or truncation.
    pub mean_log_probability: f64,
}

/// A source of draft tokens for speculative decoding, in which one forward pass verifies several tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// N-gram (prompt) lookup: the tokens that followed an earlier occurrence of the latest tokens.
    Lookup,
    /// The runtime's draft model.
    Model,
    /// The model's own multi-token prediction (MTP) head, or n-gram lookup when that has a long match.
    Head,
}

/// A flag that any thread can set to cancel a load or a reply. Clones share one flag.
#[derive(Clone, Component, Debug, Default)]
pub struct Cancel {
    flag: Arc<AtomicBool>,
    waker: Option<Waker>,
}

impl Cancel {
    /// Creates a flag that is not set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a flag that also wakes the engine's thread, which does not poll flags while it sleeps.
    #[doc(hidden)]
    pub fn waking(waker: Waker) -> Self {
        Self { waker: Some(waker), ..Self::default() }
    }

    /// Sets the flag permanently. This does not wait for the work to stop.
    pub fn cancel(&self) {
        if !self.flag.swap(true, Ordering::Relaxed) {
            self.waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Whether the flag has been set.
    pub fn is_cancelled(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// The underlying flag, for a conversion or a download to poll.
    #[doc(hidden)]
    pub fn flag(&self) -> &Arc<AtomicBool> {
        &self.flag
    }
}

/// A progress report or result of a [`Request`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// A token was generated. An end token counts.
    Token {
        /// The token.
        id: u32,
        /// The text that this token completes. It may be empty, and never ends inside a character.
        text: String,
        /// The reasoning and tool calls that this token completes.
        extras: ThinkingAndCalls,
        /// The time since the forward pass that produced the previous token, or since the request began.
        latency: Duration,
        /// The log-probabilities, if they were requested.
        logprobs: Option<Logprobs>,
        /// The token's natural log-probability, if it belongs to a best-of-N candidate.
        score: Option<f32>,
    },
    /// The outcome of a best-of-N request. It is sent just before `Finished`, unless no token was generated.
    Judged {
        /// All the replies, starting with that of the request's own seed.
        candidates: Vec<Candidate>,
        /// The index of the first candidate with the highest mean log-probability.
        winner: usize,
    },
    /// The model's scores for the token after `position`.
    Logits {
        /// A position in the prompt.
        position: usize,
        /// A score for each of the architecture's `vocab` tokens.
        logits: Vec<f32>,
    },
    /// The result of a [`Task::Likelihood`] or a [`Task::Embed`]. It comes just before the end.
    Vector(Vec<f32>),
    /// The request is over.
    Finished {
        /// Text that had been held back as the possible start of a stop string or a character.
        text: String,
        /// Reasoning and tool calls that had been held back.
        extras: ThinkingAndCalls,
        /// Why the request ended, before [`FinishReason::given_calls`] is applied.
        reason: FinishReason,
        /// Token counts and timings.
        usage: Box<Usage>,
    },
    /// The request failed. The runtime still accepts other requests.
    Failed(Error),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model wrote an end token or a stop string, or has completed its grammar.
    Stop,
    /// The model has called tools, and waits for their results.
    ToolCalls,
    /// The reply reached its maximum number of tokens, or the end of the context.
    Length,
    /// The reply was cancelled, or its engine was dropped.
    Cancelled,
}

impl FinishReason {
    /// `"stop"`, `"tool_calls"`, `"length"` or `"cancelled"`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
            Self::Cancelled => "cancelled",
        }
    }

    /// The reason to report for a reply whose tool calls were `calls`.
    #[doc(hidden)]
    pub fn given_calls(self, calls: &[ToolCall]) -> Self {
        if self == Self::Stop && !calls.is_empty() { Self::ToolCalls } else { self }
    }
}
