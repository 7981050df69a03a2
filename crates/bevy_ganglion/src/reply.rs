//! A reply, read while it is being written.

use std::{
    iter::FusedIterator,
    task::{Poll, ready},
    time::Duration,
};

use ganglion_runtime::Update;
use ganglion_text::{Aside, Logprobs};

use crate::{
    Bytes, Cancel, Candidate, ReplyStream, Result, ToolCall, Turn, Usage, updates::Updates,
};

/// A reply in progress: a blocking iterator over its [`Piece`]s.
///
/// The engine does not wait for it to be read. Dropping it cancels the reply.
#[derive(Debug)]
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    updates: Updates,
    prompt_tokens: Vec<u32>,
    left_out: usize,
    matcher_bytes: usize,
    tokens: Vec<u32>,
    text: String,
    aside: Aside,
    candidates: Vec<Candidate>,
    winner: Option<usize>,
    end: Option<Result<(FinishReason, Usage)>>,
}

/// A part of a [`Reply`]: one token, or the text that was still held back at the end. Of a
/// [best of several](crate::Request::best_of), that is all the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    text: String,
    aside: Aside,
    token: Option<(u32, Duration)>,
    logprobs: Option<Logprobs>,
}

// No log-probability is NaN.
impl Eq for Piece {}

/// A whole reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The answer, without any stop string or end token.
    pub text: String,
    /// What the model thought first, without its markup.
    pub thinking: String,
    /// How many of the [`tokens`](Self::tokens) that took, markup included.
    pub thinking_tokens: usize,
    /// The tools that it called.
    pub tool_calls: Vec<ToolCall>,
    /// The prompt as the model saw it.
    pub prompt_tokens: Vec<u32>,
    /// How many of a conversation's oldest messages the context had no room for.
    pub left_out: usize,
    /// All that was generated, with any stop string or end token.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// What it took.
    pub usage: Usage,
    /// The replies that [`best_of`](crate::Request::best_of) chose among. There are none for a
    /// plain request, or one that ended before its first token.
    pub candidates: Vec<Candidate>,
    /// Which of the candidates this is.
    pub winner: Option<usize>,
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

impl Completion {
    /// The assistant's turn, to append to the history. It has the thinking and the calls.
    pub fn turn(&self) -> Turn {
        turn(&self.text, &self.thinking, &self.tool_calls)
    }

    /// A reply that was cancelled before the engine heard of it.
    pub(crate) fn cancelled() -> Self {
        Self {
            text: String::new(),
            thinking: String::new(),
            thinking_tokens: 0,
            tool_calls: Vec::new(),
            prompt_tokens: Vec::new(),
            left_out: 0,
            tokens: Vec::new(),
            finish_reason: FinishReason::Cancelled,
            usage: Usage(Default::default()),
            candidates: Vec::new(),
            winner: None,
        }
    }
}

fn turn(text: &str, thinking: &str, calls: &[ToolCall]) -> Turn {
    Turn::assistant(text).with_thinking(thinking).with_tool_calls(calls)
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

    pub(crate) fn of(reason: ganglion_runtime::FinishReason, aside: &Aside) -> Self {
        match reason {
            ganglion_runtime::FinishReason::Length => Self::Length,
            ganglion_runtime::FinishReason::Cancelled => Self::Cancelled,
            _ if aside.tool_calls.is_empty() => Self::Stop,
            _ => Self::ToolCalls,
        }
    }
}

impl Piece {
    /// Whole characters of the answer. There may be none: part of a character, or what could be the
    /// start of a stop string or a tool call, waits for a later piece.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whole characters of what the model thinks before it answers.
    pub fn thinking(&self) -> &str {
        &self.aside.thinking
    }

    /// The calls that this piece completes.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.aside.tool_calls
    }

    /// The token that was generated.
    pub fn token(&self) -> Option<u32> {
        self.token.map(|(token, _)| token)
    }

    /// How long the token took, by the engine's clock. The first one's includes the prefill.
    pub fn latency(&self) -> Option<Duration> {
        self.token.map(|(_, latency)| latency)
    }

    /// How likely the model found the token, if the request [asked](crate::Request::logprobs).
    pub fn logprobs(&self) -> Option<&Logprobs> {
        self.logprobs.as_ref()
    }
}

impl Reply {
    pub(crate) fn new(
        updates: Updates,
        prompt_tokens: Vec<u32>,
        left_out: usize,
        matcher_bytes: usize,
    ) -> Self {
        Self {
            updates,
            prompt_tokens,
            left_out,
            matcher_bytes,
            tokens: Vec::new(),
            text: String::new(),
            aside: Aside::default(),
            candidates: Vec::new(),
            winner: None,
            end: None,
        }
    }

    /// How many of a conversation's oldest messages the context had no room for.
    pub fn left_out(&self) -> usize {
        self.left_out
    }

    /// The prompt as the model sees it.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt_tokens
    }

    /// What its compiled grammar took to begin with. The engine queues any number of requests, so
    /// a caller that keeps them within a [`grammar_memory`](crate::EngineBuilder::grammar_memory)
    /// adds this up.
    pub fn grammar_memory(&self) -> Bytes {
        self.matcher_bytes.into()
    }

    /// The same reply, for async code.
    pub fn into_stream(self) -> ReplyStream {
        ReplyStream(self)
    }

    /// A flag with which any thread can end this reply within a layer.
    pub fn canceller(&self) -> Cancel {
        self.updates.cancel.clone()
    }

    /// Waits for the end, and returns the whole reply, with the pieces that were already read.
    ///
    /// # Errors
    ///
    /// If the reply failed, whether or not the iterator has said so.
    pub fn finish(mut self) -> Result<Completion> {
        let (finish_reason, usage) = loop {
            match self.end.take() {
                Some(end) => break end?,
                None => _ = self.next(),
            }
        };
        let Self { text, aside, prompt_tokens, left_out, tokens, candidates, winner, .. } = self;
        Ok(Completion {
            text,
            thinking: aside.thinking,
            thinking_tokens: aside.thinking_tokens,
            tool_calls: aside.tool_calls,
            prompt_tokens,
            left_out,
            tokens,
            finish_reason,
            usage,
            candidates,
            winner,
        })
    }

    /// The text of the pieces that have been read.
    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// Their thinking and calls.
    pub(crate) fn aside(&self) -> &Aside {
        &self.aside
    }

    /// The assistant's turn, as far as it has been read.
    pub(crate) fn turn(&self) -> Turn {
        turn(&self.text, &self.aside.thinking, &self.aside.tool_calls)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// The next piece, if it has come.
    pub(crate) fn try_next(&mut self) -> Poll<Option<Result<Piece>>> {
        self.advance(|updates| updates.try_next())
    }

    /// The next piece, from updates that are got by `receive`.
    pub(crate) fn advance(
        &mut self,
        mut receive: impl FnMut(&mut Updates) -> Poll<Result<Update>>,
    ) -> Poll<Option<Result<Piece>>> {
        while self.end.is_none() {
            let update = ready!(receive(&mut self.updates));
            if let Some(piece) = self.absorb(update) {
                return Poll::Ready(Some(piece));
            }
        }
        Poll::Ready(None)
    }

    fn absorb(&mut self, update: Result<Update>) -> Option<Result<Piece>> {
        let piece = match update {
            Ok(Update::Token { id, text, aside, latency, logprobs, .. }) => {
                self.tokens.push(id);
                self.aside.append(&aside);
                Piece { text, aside, token: Some((id, latency)), logprobs }
            }
            Ok(Update::Finished { text, aside, reason, usage }) => {
                self.aside.append(&aside);
                self.end = Some(Ok((FinishReason::of(reason, &self.aside), Usage(*usage))));
                let has_news = !text.is_empty() || aside != Aside::default();
                has_news.then_some(Piece { text, aside, token: None, logprobs: None })?
            }
            Ok(Update::Judged { candidates, winner }) => {
                self.tokens.clone_from(&candidates[winner].tokens);
                self.candidates = candidates.into_iter().map(Candidate::of).collect();
                self.winner = Some(winner);
                return None;
            }
            Ok(_) => return None,
            Err(error) => {
                self.end = Some(Err(error.clone()));
                return Some(Err(error));
            }
        };
        self.text.push_str(&piece.text);
        Some(Ok(piece))
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.end.is_none() {
            if let Some(piece) = self.absorb(self.updates.wait()) {
                return Some(piece);
            }
        }
        None
    }
}

impl FusedIterator for Reply {}
