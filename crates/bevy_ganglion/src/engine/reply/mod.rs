//! A reply, read while it is being written.

pub(crate) mod scores;
mod stream;
mod updates;
mod vectors;

use std::{
    iter::FusedIterator,
    task::{Poll, ready},
    time::Duration,
};

use ganglion_runtime::Update;
use ganglion_text::{Logprobs, ThinkingAndCalls};

use crate::{Bytes, Cancel, Candidate, FinishReason, Result, ToolCall, Turn, Usage};
pub use scores::{Logits, Scores};
pub use stream::ReplyStream;
pub(crate) use updates::Updates;
pub(crate) use vectors::Vectors;

/// A reply in progress: a blocking iterator over its [`Piece`]s.
///
/// The engine does not wait for it to be read. Dropping it cancels the reply.
#[derive(Debug)]
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    updates: Updates,
    matcher_bytes: usize,
    /// The pieces that have been read, joined. Its finish reason and usage are set at the end.
    pub(crate) so_far: Completion,
    end: Option<Result<()>>,
}

/// A part of a [`Reply`]: one token, or the text that was still held back at the end. Of a
/// [best of several](crate::Request::best_of), that is all the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    text: String,
    extras: ThinkingAndCalls,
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

impl Completion {
    /// The assistant's turn, to append to the history. It has the thinking and the calls.
    pub fn turn(&self) -> Turn {
        Turn::assistant(&self.text).with_thinking(&self.thinking).with_tool_calls(&self.tool_calls)
    }

    fn append(&mut self, text: &str, extras: &ThinkingAndCalls) {
        self.text += text;
        self.thinking += &extras.thinking;
        self.thinking_tokens += extras.thinking_tokens;
        self.tool_calls.extend_from_slice(&extras.tool_calls);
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
            usage: Usage::default(),
            candidates: Vec::new(),
            winner: None,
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
        &self.extras.thinking
    }

    /// The calls that this piece completes.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.extras.tool_calls
    }

    /// The token that was generated.
    pub fn token(&self) -> Option<u32> {
        self.token.map(|(token, _)| token)
    }

    /// How long the token took, by the engine's clock. The first one's includes the prefill.
    /// A pass that yields several, by drafting, gives all its time to the first of them.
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
        let so_far = Completion { prompt_tokens, left_out, ..Completion::cancelled() };
        Self { updates, matcher_bytes, so_far, end: None }
    }

    /// How many of a conversation's oldest messages the context had no room for.
    pub fn left_out(&self) -> usize {
        self.so_far.left_out
    }

    /// The prompt as the model sees it.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.so_far.prompt_tokens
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
        self.by_ref().for_each(drop);
        self.end.transpose().map(|_| self.so_far)
    }

    /// The next piece, if it has come.
    pub(crate) fn try_next(&mut self) -> Poll<Option<Result<Piece>>> {
        self.advance(|updates| updates.try_next())
    }

    /// The next piece, from updates that are got by `receive`.
    fn advance(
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
        let all = &mut self.so_far;
        match update {
            Ok(Update::Token { id, text, extras, latency, logprobs, .. }) => {
                all.tokens.push(id);
                all.append(&text, &extras);
                Some(Ok(Piece { text, extras, token: Some((id, latency)), logprobs }))
            }
            Ok(Update::Finished { text, extras, reason, usage }) => {
                all.append(&text, &extras);
                (all.finish_reason, all.usage) = (reason.given_calls(&all.tool_calls), *usage);
                self.end = Some(Ok(()));
                let has_news = !text.is_empty() || extras != ThinkingAndCalls::default();
                has_news.then_some(Ok(Piece { text, extras, token: None, logprobs: None }))
            }
            Ok(Update::Judged { candidates, winner }) => {
                all.tokens.clone_from(&candidates[winner].tokens);
                (all.candidates, all.winner) = (candidates, Some(winner));
                None
            }
            Ok(_) => None,
            Err(error) => {
                self.end = Some(Err(error.clone()));
                Some(Err(error))
            }
        }
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.advance(|updates| Poll::Ready(updates.wait())) {
            Poll::Ready(piece) => piece,
            Poll::Pending => unreachable!("a blocking receive is always ready"),
        }
    }
}

impl FusedIterator for Reply {}
