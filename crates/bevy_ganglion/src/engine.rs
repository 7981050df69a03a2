//! A loaded model, behind blocking calls.

use async_channel::{bounded, unbounded};
use ganglion_plan::Bytes;
use ganglion_runtime::{Draft, Task};

use crate::{
    EngineBuilder, Error, ErrorKind, ModelSource, Reply, Request, Result, Scores, Tokenizer, Trace,
    request::check_length, thread::EngineThread,
};

/// A model running inside a memory budget, on threads of its own.
///
/// It can be shared between threads. Dropping it cancels its replies, joins its threads and gives
/// its memory back.
#[derive(Debug)]
pub struct Engine {
    pub(crate) thread: EngineThread,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) budget: Bytes,
    pub(crate) context: usize,
    pub(crate) draft: Option<Draft>,
    pub(crate) trace: Option<Trace>,
    pub(crate) notices: Vec<String>,
}

impl Engine {
    /// Starts to describe an engine for a hub id, a folder, a GGUF file or a pack.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    /// Starts a reply, and returns at once.
    ///
    /// Whatever prefix the prompt shares with the request before is not computed again, so a
    /// conversation is carried on by sending all of it.
    ///
    /// # Errors
    ///
    /// If the prompt is empty or longer than the context, the template rejects the chat, or a
    /// sampling setting is out of range.
    pub fn generate(&self, request: Request) -> Result<Reply> {
        let prompt = request.encode(&self.tokenizer, self.context)?;
        let mut generation = request.generation;
        generation.draft = self.draft;
        let updates =
            self.thread.submit(prompt.clone(), Task::Generate(generation), unbounded())?;
        Ok(Reply::new(updates, prompt))
    }

    /// Finds out whether the engine would take `request`, and returns the length of its prompt.
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate).
    pub fn check(&self, request: &Request) -> Result<usize> {
        request.encode(&self.tokenizer, self.context).map(|tokens| tokens.len())
    }

    /// Runs `tokens` through the model, for the logits at each position from `from` to the last.
    ///
    /// # Errors
    ///
    /// If there are more tokens than the context holds, or `from` is not one of their positions.
    pub fn score(&mut self, tokens: &[u32], from: usize) -> Result<Scores<'_>> {
        check_length(tokens.len(), self.context)?;
        if from >= tokens.len() {
            let message = format!("cannot score from position {from} of {} tokens", tokens.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let channel = bounded(Scores::QUEUE);
        self.thread.submit(tokens.to_vec(), Task::Score { from }, channel).map(Scores::new)
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The memory budget that the engine keeps to.
    pub fn memory(&self) -> Bytes {
        self.budget
    }

    /// The slower ways of reading that had to be taken, as lines for the user.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The trace, if one was asked for.
    pub fn trace(&self) -> Option<Trace> {
        self.trace.clone()
    }
}
