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
/// The engine keeps generating whether or not you read it. Dropping it cancels the reply.
#[derive(Debug)]
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    updates: Updates,
    matcher_bytes: usize,
    /// The pieces that have been read, joined. Its finish reason and usage are set at the end.
    pub(crate) so_far: Completion,
    end: Option<Result<()>>,
}

/// A part of a [`Reply`]: one token, or text that was held back until the end. With
/// [`best_of`](crate::Request::best_of) above 1, a single piece has all the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    text: String,
    extras: ThinkingAndCalls,
    token: Option<(u32, Duration)>,
    logprobs: Option<Logprobs>,
}

// No log-probability is NaN.
impl Eq for Piece {}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The answer, without any stop string or end token.
    pub text: String,
    /// The model's reasoning before the answer, without its markup.
    pub thinking: String,
    /// How many of the [`tokens`](Self::tokens) were reasoning, including its markup.
    pub thinking_tokens: usize,
    /// The tool calls in the reply.
    pub tool_calls: Vec<ToolCall>,
    /// The prompt as the model saw it.
    pub prompt_tokens: Vec<u32>,
    /// How many of a conversation's oldest messages were left out of the prompt to fit the context.
    pub left_out: usize,
    /// Every generated token, including those of any stop string and the end token.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Token counts, timings and cache statistics.
    pub usage: Usage,
    /// The candidates that [`best_of`](crate::Request::best_of) chose among. It is empty for a plain
    /// request, or one that ended before its first token.
    pub candidates: Vec<Candidate>,
    /// The index of this reply in [`candidates`](Self::candidates).
    pub winner: Option<usize>,
}

impl Completion {
    /// This reply as an assistant turn, with its reasoning and tool calls, to append to a history.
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
    /// The new text of the answer. It may be empty, because an incomplete UTF-8 character, or a
    /// possible start of a stop string or tool call, is held back for a later piece.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The new text of the model's reasoning, in whole characters.
    pub fn thinking(&self) -> &str {
        &self.extras.thinking
    }

    /// The calls that this piece completes.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.extras.tool_calls
    }

    /// The generated token, or `None` if this piece only has text that was held back.
    pub fn token(&self) -> Option<u32> {
        self.token.map(|(token, _)| token)
    }

    /// How long the engine took to generate the token. The first token's time includes the prefill. When
    /// speculative decoding yields several tokens in one pass, the first gets all of the pass's time.
    pub fn latency(&self) -> Option<Duration> {
        self.token.map(|(_, latency)| latency)
    }

    /// The token's log-probabilities, if the request [asked for them](crate::Request::logprobs).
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

    /// How many of a conversation's oldest messages were left out of the prompt to fit the context.
    pub fn left_out(&self) -> usize {
        self.so_far.left_out
    }

    /// The prompt as the model sees it.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.so_far.prompt_tokens
    }

    /// The initial memory use of this reply's compiled grammar.
    ///
    /// The engine queues any number of requests. To stay within a
    /// [`grammar_memory`](crate::EngineBuilder::grammar_memory), add this up over your unfinished replies.
    pub fn grammar_memory(&self) -> Bytes {
        self.matcher_bytes.into()
    }

    /// Converts this reply to a stream, for async code.
    pub fn into_stream(self) -> ReplyStream {
        ReplyStream(self)
    }

    /// Returns a flag with which any thread can cancel this reply. It takes effect by the end of the current layer.
    pub fn canceller(&self) -> Cancel {
        self.updates.cancel.clone()
    }

    /// Waits for the end, and returns the whole reply, with the pieces that were already read.
    ///
    /// # Errors
    ///
    /// If the reply failed, even if the iterator has already yielded the error.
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
