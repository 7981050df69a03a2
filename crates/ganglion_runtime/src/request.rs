//! What goes into the engine's world, and what comes out.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_channel::Sender;
use bevy_ecs::prelude::*;
use ganglion_text::{Adjustments, Aside, Logprobs, Matcher, ReplyParser, Sampling, StreamDecoder};

use crate::{Client, Error};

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

/// A request's claim against the others. It changes when text comes, never what it is.
///
/// A higher one is started first, and is the last to give up its KV cache when memory is short.
/// While it is being served, lower ones take part in one step of four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    /// Where guesses about the next tokens come from. They change the speed, never the text.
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

/// One of the replies that [`Generation::best_of`] chose among.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The seed with which a plain request gives this reply.
    pub seed: u64,
    /// All that it generated, which is at least one token.
    pub tokens: Vec<u32>,
    /// Its answer.
    pub text: String,
    /// Its thinking and tool calls.
    pub aside: Aside,
    /// Why it ended.
    pub reason: FinishReason,
    /// The mean of its tokens' log-probabilities.
    pub mean_log_probability: f64,
}

/// A source of guesses, several of which one pass over the weights can confirm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// What followed the last few tokens when they came up before.
    Lookup,
    /// The runtime's draft model.
    Model,
}

/// A flag that any thread can raise to end a request.
#[derive(Clone, Component, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Raises the flag.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether the flag has been raised.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl From<Arc<AtomicBool>> for Cancel {
    fn from(flag: Arc<AtomicBool>) -> Self {
        Self(flag)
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
        aside: Aside,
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
    /// The request is over.
    Finished {
        /// Text that had been held back as the possible start of a stop string or a character.
        text: String,
        /// Thinking and tool calls that had been held back.
        aside: Aside,
        /// Why it is over.
        reason: FinishReason,
        /// What it took.
        usage: Box<Usage>,
    },
    /// The request cannot go on. The runtime still takes others.
    Failed(Error),
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model wrote an end token, a stop string or all of its grammar, or the prompt has been scored.
    Stop,
    /// The reply reached its limit, or the end of the context.
    Length,
    /// The request was cancelled.
    Cancelled,
}

/// What a request took. Decoding is all that comes after the first token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was already in the KV cache.
    pub reused_tokens: usize,
    /// The length of the reply.
    pub generated_tokens: usize,
    /// How many tokens the candidates that lost a best-of decoded, after their first.
    pub discarded_tokens: usize,
    /// How many tokens were drafted.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
    /// The time to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
    /// What the cache did while decoding.
    pub decode: Counters,
    /// What the cache has done since the model was opened, loading included.
    pub lifetime: Counters,
}

impl Usage {
    /// The prompt's tokens that were computed, over the time to the first token.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prompt_tokens - self.reused_tokens, self.prefill_time)
    }

    /// Each candidate's tokens after its first, over their time. Zero if there were none.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.generated_tokens.saturating_sub(1) + self.discarded_tokens, self.decode_time)
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// Counts of what a model's cache has done.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// How many times a layer needed a cluster.
    pub lookups: u64,
    /// How many of those took no read. A cluster that was prefetched is a miss.
    pub hits: u64,
    /// How many clusters were dropped from memory.
    pub evictions: u64,
    /// How many clusters were read on a guess.
    pub prefetches: u64,
    /// How many guesses were right.
    pub useful_prefetches: u64,
    /// How many reads landed after one that was submitted later.
    pub overtaken_reads: u64,
    /// How many reads took longer than a simulated device would have, since the real one is slower.
    pub slow_reads: u64,
    /// All that was read from flash.
    pub flash_bytes: u64,
    /// The size of the weights that were computed with, counted once for each pass.
    pub weight_bytes: u64,
    /// How many reads have landed.
    pub reads: u64,
    /// The neurons of the experts that rows went through, if they are bundles, counted for each row.
    pub neurons_offered: u64,
    /// How many of those were predicted. Without a predictor, all are.
    pub neurons_predicted: u64,
    /// How many of those had a gate that was not zero.
    pub open_gates: u64,
    /// How many of those had an activation that was not zero.
    pub neurons_fired: u64,
    /// How many times a layer with a predictor needed a neuron, for any number of rows.
    pub neuron_lookups: u64,
    /// How many of those took no read.
    pub neuron_hits: u64,
    /// The needed neurons that an accelerator computed, counted for each row. It does not say which
    /// of them were open, or fired.
    pub neurons_accelerated: u64,
}

impl Counters {
    /// The share of lookups that were hits, from 0 to 1: of neurons where there is a predictor, and
    /// otherwise of clusters. It is 1 if there were none.
    pub fn hit_rate(&self) -> f64 {
        match (self.neuron_lookups, self.lookups) {
            (0, 0) => 1.0,
            (0, lookups) => self.hits as f64 / lookups as f64,
            (lookups, _) => self.neuron_hits as f64 / lookups as f64,
        }
    }

    pub(crate) fn since(self, earlier: Self) -> Self {
        self.zip(earlier, |own, earlier| own - earlier)
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.zip(other, |own, other| own + other)
    }

    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            lookups: join(self.lookups, other.lookups),
            hits: join(self.hits, other.hits),
            evictions: join(self.evictions, other.evictions),
            prefetches: join(self.prefetches, other.prefetches),
            useful_prefetches: join(self.useful_prefetches, other.useful_prefetches),
            overtaken_reads: join(self.overtaken_reads, other.overtaken_reads),
            slow_reads: join(self.slow_reads, other.slow_reads),
            flash_bytes: join(self.flash_bytes, other.flash_bytes),
            weight_bytes: join(self.weight_bytes, other.weight_bytes),
            reads: join(self.reads, other.reads),
            neurons_offered: join(self.neurons_offered, other.neurons_offered),
            neurons_predicted: join(self.neurons_predicted, other.neurons_predicted),
            open_gates: join(self.open_gates, other.open_gates),
            neurons_fired: join(self.neurons_fired, other.neurons_fired),
            neuron_lookups: join(self.neuron_lookups, other.neuron_lookups),
            neuron_hits: join(self.neuron_hits, other.neuron_hits),
            neurons_accelerated: join(self.neurons_accelerated, other.neurons_accelerated),
        }
    }
}
