//! The replies that one request asked for, as one sequence of [`Delta`]s.

use std::{future::poll_fn, sync::Arc, task::Poll};

use bevy_ganglion::{Completion, FinishReason, Piece, Reply, ReplyStream, ToolCall};
use futures_lite::StreamExt;

use super::{logprobs::Scored, settings::MAX_STOP_BYTES};
use crate::{
    commands::serve::{
        Server,
        error::{ApiError, Result},
    },
    output::note,
};

/// What is new in one choice. A whole choice is the sum of its deltas.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub text: String,
    pub thinking: String,
    /// Each with its number among the choice's calls.
    pub calls: Vec<(usize, ToolCall)>,
    pub scored: Vec<Scored>,
    pub finish_reason: Option<FinishReason>,
    /// The stop string that ended it.
    pub stop: Option<String>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        let has_words = !self.text.is_empty() || !self.thinking.is_empty();
        !has_words && self.calls.is_empty() && self.finish_reason.is_none()
    }

    /// The bytes of text that it stands for.
    pub fn text_bytes(&self) -> usize {
        let calls = self.calls.iter().map(|(_, call)| call.arguments.to_string().len());
        self.text.len() + self.thinking.len() + calls.sum::<usize>()
    }

    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.thinking += &next.thinking;
        self.calls.extend(next.calls);
        self.scored.extend(next.scored);
        self.finish_reason = next.finish_reason;
    }
}

/// The replies to one request. Dropping this cancels those that have not finished.
pub struct Replies {
    server: Arc<Server>,
    live: Vec<Live>,
    /// How many choices in a row have the same prompt.
    per_prompt: usize,
    stops: Vec<String>,
    pub usage: Usage,
}

struct Live {
    index: usize,
    stream: ReplyStream,
    calls: usize,
    characters: usize,
    has_answered: bool,
    /// The tokens whose text is still held back. It may prove to be a stop string or a tool call.
    held: Vec<Scored>,
}

/// Token counts for a request. Each prompt counts once, and only finished choices are included.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub thinking: usize,
}

impl Replies {
    pub fn new(
        server: Arc<Server>,
        replies: Vec<Reply>,
        per_prompt: usize,
        stops: Vec<String>,
    ) -> Self {
        let prompt = replies.iter().step_by(per_prompt).map(|it| it.prompt_tokens().len()).sum();
        let live = replies.into_iter().map(Reply::into_stream).enumerate();
        let live = live.map(|(index, stream)| Live {
            index,
            stream,
            calls: 0,
            characters: 0,
            has_answered: false,
            held: vec![],
        });
        Self {
            server,
            live: live.collect(),
            per_prompt,
            stops,
            usage: Usage { prompt, ..Usage::default() },
        }
    }

    /// The index of each choice that has not ended, and of its prompt.
    pub fn choices(&self) -> impl Iterator<Item = (usize, usize)> {
        self.live.iter().map(|live| (live.index, live.index / self.per_prompt))
    }

    /// Waits for the next delta from any choice, or returns `None` once all have finished. It is
    /// cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Delta>> {
        while !self.live.is_empty() {
            let (place, piece) = poll_fn(|cx| {
                let polls = self.live.iter_mut().map(|live| live.stream.poll_next(cx));
                let mut polls = polls.enumerate().map(|(place, poll)| poll.map(|it| (place, it)));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            })
            .await;
            let delta = match piece {
                Some(piece) => self.live[place].read(&piece?, &self.server),
                None => {
                    let Live { index, stream, .. } = self.live.remove(place);
                    self.end(index, &stream.finish().await?)?
                }
            };
            if !delta.is_empty() {
                return Ok(Some(delta));
            }
        }
        Ok(None)
    }

    fn end(&mut self, index: usize, completion: &Completion) -> Result<Delta> {
        let Completion { usage, finish_reason, thinking_tokens, candidates, .. } = completion;
        if *finish_reason == FinishReason::Cancelled {
            return Err(ApiError::stopped("the engine has stopped"));
        }
        self.server.health.note_success();
        if index.is_multiple_of(self.per_prompt) {
            self.usage.cached += usage.reused_tokens();
        }
        let sampled: usize = candidates.iter().map(|candidate| candidate.tokens.len()).sum();
        self.usage.generated += usage.generated_tokens().max(sampled);
        self.usage.thinking += thinking_tokens;
        if self.server.verbose {
            note(format_args!(
                "prompt: {} tokens, {} of them cached, in {:.2} s; reply: {} tokens at {:.1} tokens/s; {}",
                usage.prompt_tokens(),
                usage.reused_tokens(),
                usage.prefill_time().as_secs_f64(),
                usage.generated_tokens(),
                usage.decode_tokens_per_second(),
                finish_reason.as_str(),
            ));
        }
        let stop =
            (*finish_reason == FinishReason::Stop).then(|| self.stop_at_end_of(&completion.tokens));
        Ok(Delta {
            index,
            finish_reason: Some(*finish_reason),
            stop: stop.flatten(),
            ..Delta::default()
        })
    }

    /// The stop string that the last of `tokens` completes. If there are several, the one that
    /// starts first.
    fn stop_at_end_of(&self, tokens: &[u32]) -> Option<String> {
        let tokenizer = self.server.engine.tokenizer();
        let (&last, earlier) =
            tokens.split_last().filter(|(last, _)| !tokenizer.is_control(**last))?;
        let earlier = earlier.iter().skip(earlier.len().saturating_sub(MAX_STOP_BYTES));
        let mut tail: Vec<_> = earlier.flat_map(|&token| tokenizer.token_bytes(token)).collect();
        let old = tail.len();
        tail.extend(tokenizer.token_bytes(last));
        let starts = self.stops.iter().filter_map(|stop| {
            let mut starts = (old + 1).saturating_sub(stop.len())..tail.len();
            Some((starts.find(|&at| tail[at..].starts_with(stop.as_bytes()))?, stop))
        });
        starts.min().map(|(_, stop)| stop.clone())
    }
}

impl Live {
    fn read(&mut self, piece: &Piece, server: &Server) -> Delta {
        let tokenizer = server.engine.tokenizer();
        if let Some((token, logprobs)) = piece.token().zip(piece.logprobs())
            && !tokenizer.is_control(token)
        {
            self.held.push(Scored { token, offset: self.characters, logprobs: logprobs.clone() });
            let is_first_byte = |byte: &&u8| **byte & 0xC0 != 0x80;
            self.characters += tokenizer.token_bytes(token).iter().filter(is_first_byte).count();
        }
        let mut delta = Delta {
            index: self.index,
            text: piece.text().to_owned(),
            thinking: piece.thinking().to_owned(),
            calls: (self.calls..).zip(piece.tool_calls().iter().cloned()).collect(),
            ..Delta::default()
        };
        self.calls += delta.calls.len();
        if !delta.text.is_empty() {
            if !std::mem::replace(&mut self.has_answered, true) {
                let tokens = self.held.iter().map(|it| tokenizer.token_bytes(it.token));
                self.held.drain(..markup_before(&delta.text, tokens));
            }
            delta.scored = std::mem::take(&mut self.held);
        } else if !delta.is_empty() {
            self.held.clear();
        }
        delta
    }
}

/// The number of leading `tokens` that are markup, such as the end of the reasoning, and not part
/// of the answer's first `text`.
fn markup_before(
    text: &str,
    mut tokens: impl DoubleEndedIterator<Item = Vec<u8>> + ExactSizeIterator,
) -> usize {
    let mut tail = Vec::new();
    let covers = |token| {
        tail.splice(..0, token);
        tail.windows(text.len()).any(|part: &[u8]| part == text.as_bytes())
    };
    tokens.rposition(covers).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_s_scores_begin_with_its_own_first_token() {
        let skipped =
            |text, tokens: &[&[u8]]| markup_before(text, tokens.iter().map(|it| it.to_vec()));
        assert_eq!(skipped("Yes", &[b"</think>", b"\n\n", b"Yes"]), 2);
        assert_eq!(skipped("<b", &[b"</think>", b"<", b"b"]), 1);
        assert_eq!(skipped("é", &[b"final", b"\xC3", b"\xA9"]), 1);
        assert_eq!(skipped("\u{FFFD}", &[b"\xC3", b"\xC3"]), 0);
        // The second may yet be a stop string.
        assert_eq!(skipped("No", &[b"No", b"."]), 0);
    }
}
