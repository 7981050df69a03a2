//! The answer of either kind of completion: a list of choices.

use bevy_ganglion::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    answer::{Out, Writer},
    fields::Fields,
    random_id,
    replies::{Delta, Replies, Usage},
};
use crate::commands::serve::{
    error::{ApiError, Result},
    now,
};

/// What a choice looks like.
pub trait Shape: Send + 'static {
    /// How an answer's id begins.
    const ID: &str;
    /// The `object` field of a complete response, and that of a streamed chunk.
    const OBJECTS: [&str; 2];

    /// What a choice has before its first token. A stream begins with it, if there is anything.
    fn opening(&self, prompt: usize) -> Option<Delta>;

    /// A whole choice, or the next part of one that is streamed.
    fn choice<'a>(&self, delta: &'a Delta, is_part: bool, _: &'a Tokenizer) -> impl Serialize;
}

pub struct Choices<S> {
    shape: S,
    id: String,
    created: u64,
    /// Whether a stream ends with its `usage`.
    include_usage: bool,
    /// Each choice so far, unless they are streamed.
    whole: Vec<Delta>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<S: Shape> Choices<S> {
    pub fn new(shape: S, fields: &Fields) -> Result<Self> {
        let options = fields.get::<StreamOptions>("stream_options")?;
        let include_usage = options.and_then(|it| it.include_usage).unwrap_or(false);
        let id = format!("{}-{}", S::ID, random_id());
        Ok(Self { shape, id, created: now(), include_usage, whole: Vec::new() })
    }

    fn write(&self, deltas: &[Delta], usage: Option<Value>, out: &mut Out) -> Result<()> {
        let (server, is_part) = (out.server.clone(), out.is_stream());
        let tokenizer = server.engine.tokenizer();
        let envelope = Envelope {
            id: &self.id,
            object: S::OBJECTS[usize::from(is_part)],
            created: self.created,
            model: &server.name,
            choices: deltas.iter().map(|it| self.shape.choice(it, is_part, tokenizer)).collect(),
            usage,
        };
        out.event(None, &envelope).and_then(|()| out.whole(&envelope))
    }
}

impl<S: Shape> Writer for Choices<S> {
    fn open(&mut self, replies: &Replies, out: &mut Out) -> Result<()> {
        for (index, prompt) in replies.choices() {
            let opening = self.shape.opening(prompt);
            if !out.is_stream() {
                let opening = opening.unwrap_or_default();
                out.lease.take(2 * opening.text_bytes())?;
                self.whole.push(Delta { index, ..opening });
            } else if let Some(opening) = opening {
                self.add(Delta { index, ..opening }, out)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, delta: Delta, out: &mut Out) -> Result<()> {
        if out.is_stream() {
            return self.write(&[delta], self.include_usage.then_some(Value::Null), out);
        }
        self.whole[delta.index].append(delta);
        Ok(())
    }

    fn close(&mut self, usage: Usage, out: &mut Out) -> Result<()> {
        let Usage { prompt, cached, generated, thinking } = usage;
        let usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": thinking },
        });
        if self.include_usage || !out.is_stream() {
            self.write(&self.whole, Some(usage), out)?;
        }
        out.send("data: [DONE]\n\n");
        Ok(())
    }

    fn fail(&mut self, error: &ApiError, out: &mut Out) -> Result<()> {
        out.event(None, &error.to_json())
    }
}
