//! What goes into the engine's world, and what comes out.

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
    /// What to do with them.
    pub task: Task,
    /// Where results go. The engine waits while this is full, and cancels if it is closed.
    pub updates: Sender<Update>,
    /// Ends the request within a layer or, far back in a long queue, between steps.
    pub cancel: Cancel,
    /// Its claim against other requests.
    pub priority: Priority,
    /// The conversation that it is a turn of.
    pub owner: Option<Owner>,
    /// On whose behalf it is made, if not on the app's own.
    pub client: Option<Client>,
}

/// A reply's standing beside others. It changes when tokens come, never which.
///
/// A higher one starts first, and is the last to lose its KV cache when memory is short. Replies
/// below the highest that is live advance in one step of four.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// For what nobody is waiting for.
    Low,
    /// The default.
    #[default]
    Normal,
    /// For what the user is waiting for.
    High,
}

/// A conversation's identity. The KV cache of its last request is kept while a clone of this lives,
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
    /// The same, with a step for each position after the first, as if they were being generated.
    ScoreByToken {
        /// The first position.
        from: usize,
    },
    /// Send an [`Update::Vector`] with the log-probability of each of these tokens.
    Likelihood {
        /// What follows each of the prompt's last positions, so the prompt ends with all but the last.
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
    /// The most tokens to generate. `None` is as many as the context has room for.
    pub max_tokens: Option<usize>,
    /// Strings that end the reply, and are left out of it.
    pub stops: Vec<String>,
    /// Whether to carry on past the model's end tokens.
    pub ignore_end: bool,
    /// How tokens become text.
    pub decoder: StreamDecoder,
    /// How that is divided into thinking, tool calls and the answer, which is all that stops see.
    pub parser: ReplyParser,
    /// Where draft tokens come from. They change the speed, never the text.
    pub draft: Option<Draft>,
    /// How many replies to sample, for the likeliest to be kept. If there are several, no
    /// [`Update::Token`] is sent, and all the text comes with [`Update::Finished`].
    pub best_of: Option<usize>,
    /// The grammar that the reply follows, and ends with.
    pub matcher: Option<Box<Matcher>>,
    /// What to add to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
    /// Whether each token comes with [`Logprobs`], and for how many of the likeliest.
    pub logprobs: Option<usize>,
}

impl Generation {
    /// The most that [`best_of`](Self::best_of) can be.
    pub const MAX_BEST_OF: usize = 16;

    /// Checks that every setting is in range.
    ///
    /// # Errors
    ///
    /// For the first that is not.
    pub fn validate(&self) -> Result<(), Error> {
        self.sampling.validate()?;
        Adjustments::validate_bias(&self.bias)?;
        if let Some(top) = self.logprobs.filter(|&top| top > Logprobs::MAX_TOP) {
            return Err(Error::Logprobs(top));
        }
        let wrong = self.best_of.filter(|count| !(1..=Self::MAX_BEST_OF).contains(count));
        wrong.map_or(Ok(()), |count| Err(Error::BestOf(count)))
    }

    /// How many replies are computed. Greedy ones would all be alike.
    pub(crate) fn candidates(&self) -> usize {
        let asked = self.best_of.filter(|_| !self.sampling.is_greedy());
        asked.map_or(1, |count| count.clamp(1, Self::MAX_BEST_OF))
    }
}

/// One of the replies that a best-of-N request sampled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The seed with which a plain request gives this reply.
    pub seed: u64,
    /// Its answer, without any stop string or end token.
    pub text: String,
    /// What it thought first.
    pub thinking: String,
    /// The tools that it called.
    pub tool_calls: Vec<ToolCall>,
    /// All that it generated, with any stop string or end token. There is at least one.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The mean over its [`tokens`](Self::tokens) of the natural logarithm of their probability,
    /// by the model's own logits: before any penalty, temperature or truncation.
    pub mean_log_probability: f64,
}

/// A source of draft tokens for speculative decoding: one pass over the weights can confirm several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// What followed the last few tokens when they came up before.
    Lookup,
    /// The runtime's draft model.
    Model,
    /// The model's own multi-token-prediction head, or lookup where that has a long match.
    Head,
}

/// A flag that any thread can raise, to end a load or a reply. Clones share one flag.
#[derive(Clone, Component, Debug, Default)]
pub struct Cancel {
    flag: Arc<AtomicBool>,
    waker: Option<Waker>,
}

impl Cancel {
    /// A flag that has not been raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that also wakes the thread that steps, which looks at no flag while it sleeps.
    #[doc(hidden)]
    pub fn waking(waker: Waker) -> Self {
        Self { waker: Some(waker), ..Self::default() }
    }

    /// Raises the flag, for good. This does not wait.
    pub fn cancel(&self) {
        if !self.flag.swap(true, Ordering::Relaxed) {
            self.waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Whether the flag has been raised.
    pub fn is_cancelled(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// The flag itself, for a conversion or a download to watch.
    #[doc(hidden)]
    pub fn flag(&self) -> &Arc<AtomicBool> {
        &self.flag
    }
}

/// News of a [`Request`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// A token was generated. An end token counts.
    Token {
        /// The token.
        id: u32,
        /// The whole characters that it releases, which may be none.
        text: String,
        /// The thinking and tool calls that it releases.
        extras: ThinkingAndCalls,
        /// The time since the pass that gave the token before, or since the request began.
        latency: Duration,
        /// How likely it was, if that was asked.
        logprobs: Option<Logprobs>,
        /// The natural logarithm of its probability, if it is part of a best-of's candidate.
        score: Option<f32>,
    },
    /// A best-of request has its winner. It comes just before the end, unless no token was made.
    Judged {
        /// All the replies, starting with that of the request's own seed.
        candidates: Vec<Candidate>,
        /// The first with the highest mean log-probability.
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
        /// Thinking and tool calls that had been held back.
        extras: ThinkingAndCalls,
        /// Why it is over, before [`FinishReason::given_calls`].
        reason: FinishReason,
        /// What it took.
        usage: Box<Usage>,
    },
    /// The request cannot go on. The runtime still takes others.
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
    /// The reply reached its limit, or the end of the context.
    Length,
    /// The reply was cancelled, or its engine dropped.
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

    /// The reason of a reply that has made these `calls` in all.
    #[doc(hidden)]
    pub fn given_calls(self, calls: &[ToolCall]) -> Self {
        if self == Self::Stop && !calls.is_empty() { Self::ToolCalls } else { self }
    }
}
