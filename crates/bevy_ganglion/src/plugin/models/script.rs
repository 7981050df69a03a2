//! A stand-in for a model, for testing a game without weights.

use std::{collections::VecDeque, fmt, time::Duration};

use async_channel::{Sender, unbounded};
use ganglion_model::checksum;
use ganglion_runtime::Update;
use ganglion_text::ThinkingAndCalls;
use serde_json::Value;

use crate::{
    Cancel, Error, ErrorKind, FinishReason, Reply, Result, ToolCall, Turn,
    engine::{reply::Updates, thread::PanicMessage},
};

/// The size of a script's embeddings.
const EMBEDDING_LEN: usize = 256;

/// A stand-in for a model in tests: a queue of scripted replies, delivered through the usual events.
///
/// ```
/// # use bevy_ganglion::prelude::*;
/// let script = Script::new().call("Buy", serde_json::json!({"item": "ale"})).say("Two coins.");
/// App::new().add_plugins(GanglionPlugin::scripted(script));
/// ```
///
/// It runs within the frame, so a test never has to sleep: the model is ready after one update, and
/// each reply gains one word per update. Settings and grammars are ignored.
///
/// A choice consumes the next line, which must be one of the options. An embedding consumes none. It is
/// a bag of words, so texts that share words are similar.
#[derive(Default)]
#[must_use]
pub struct Script {
    lines: VecDeque<Result<Turn>>,
    fallback: Option<Box<dyn FnMut(&[Turn]) -> Turn + Send>>,
    calls: usize,
    playing: Vec<Playback>,
}

/// The engine's end of one scripted reply. Dropping it cancels what is left.
struct Playback {
    left: VecDeque<Update>,
    updates: Sender<Update>,
    cancel: Cancel,
}

impl Script {
    /// An empty script. A prompt fails if the script has no line left.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a reply of text. For a typed reply, that is its JSON.
    pub fn say(self, text: impl Into<String>) -> Self {
        self.turn(Turn::assistant(text))
    }

    /// Adds a reply that calls a tool.
    pub fn call(mut self, tool: impl Into<String>, arguments: Value) -> Self {
        self.calls += 1;
        let call = ToolCall::new(format!("call{:05}", self.calls), tool, arguments);
        self.turn(Turn::assistant("").with_tool_calls(&[call]))
    }

    /// Adds a reply with any text, thinking and calls.
    pub fn turn(mut self, reply: Turn) -> Self {
        self.lines.push_back(Ok(reply));
        self
    }

    /// Adds a reply that fails, as if the model's file could not be read.
    pub fn fail(mut self, message: &str) -> Self {
        self.lines.push_back(Err(Error::new(ErrorKind::System, message)));
        self
    }

    /// Sets a fallback that computes a reply from the history, once the scripted lines have run out.
    pub fn otherwise(self, reply: impl FnMut(&[Turn]) -> Turn + Send + 'static) -> Self {
        Self { fallback: Some(Box::new(reply)), ..self }
    }

    pub(in crate::plugin) fn next_line(&mut self, history: &[Turn]) -> Result<Turn> {
        let line = self.lines.pop_front().or_else(|| Some(Ok(self.fallback.as_mut()?(history))));
        line.unwrap_or_else(|| Err(Error::invalid("the script has no line left: add one")))
    }

    pub(super) fn reply(&mut self, history: &[Turn]) -> Result<Reply> {
        let line = self.next_line(history)?;
        let (text, thinking) = (line.plain_text(), line.thinking().unwrap_or_default());
        let thoughts = thinking.split_inclusive(' ').map(|word| token("", word));
        let mut left: VecDeque<_> =
            thoughts.chain(text.split_inclusive(' ').map(|word| token(word, ""))).collect();
        left.push_back(finished(FinishReason::Stop, line.tool_calls()));

        let ((updates, receiver), cancel) = (unbounded(), Cancel::new());
        self.playing.push(Playback { left, updates, cancel: cancel.clone() });
        let updates =
            Updates { receiver: Box::pin(receiver), cancel, panic: PanicMessage::default() };
        Ok(Reply::new(updates, Vec::new(), 0, 0))
    }

    /// Gives each reply its next word, and ends those that have been stopped.
    pub(super) fn play(&mut self, is_suspended: bool) {
        self.playing.retain(|reply| !reply.cancel.is_cancelled() && !reply.left.is_empty());
        for reply in self.playing.iter_mut().filter(|_| !is_suspended) {
            reply
                .left
                .pop_front()
                .into_iter()
                .for_each(|update| _ = reply.updates.try_send(update));
        }
    }

    pub(super) fn stop(&mut self) {
        self.playing.clear();
    }

    /// A bag of words, by the hashing trick.
    pub(in crate::plugin) fn embed(text: &str) -> Vec<f32> {
        let mut counts = vec![0.0_f32; EMBEDDING_LEN];
        let text = text.to_lowercase();
        for word in text.split(|it: char| !it.is_alphanumeric()).filter(|it| !it.is_empty()) {
            counts[checksum(word.as_bytes()) as usize % EMBEDDING_LEN] += 1.0;
        }
        let length = counts.iter().map(|count| count * count).sum::<f32>().sqrt().max(1.0);
        counts.iter().map(|count| count / length).collect()
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").field("lines", &self.lines).finish_non_exhaustive()
    }
}

impl Drop for Playback {
    fn drop(&mut self) {
        if !self.left.is_empty() {
            _ = self.updates.try_send(finished(FinishReason::Cancelled, Vec::new()));
        }
    }
}

fn token(text: &str, thinking: &str) -> Update {
    let mut extras = ThinkingAndCalls::default();
    (extras.thinking, extras.thinking_tokens) = (thinking.into(), usize::from(text.is_empty()));
    let (text, latency) = (text.into(), Duration::ZERO);
    Update::Token { id: 0, text, extras, latency, logprobs: None, score: None }
}

fn finished(reason: FinishReason, calls: Vec<ToolCall>) -> Update {
    let mut extras = ThinkingAndCalls::default();
    extras.tool_calls = calls;
    Update::Finished { text: String::new(), extras, reason, usage: Box::default() }
}
