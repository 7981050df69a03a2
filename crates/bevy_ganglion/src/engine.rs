//! A loaded model, behind blocking calls.

use async_channel::{bounded, unbounded};
use ganglion_runtime::{Draft, Task};

use crate::{
    Conversation, EngineBuilder, Error, ErrorKind, ModelSource, Reply, Request, Result, Scores,
    Tokenizer, Trace,
    compiler::{Compiler, Lender},
    dense::Notices,
    lifecycle::Lifecycle,
    request::{Encoded, check_length},
    thread::EngineThread,
};

/// A model running inside a memory budget, on threads of its own.
///
/// It can be shared between threads. Dropping it cancels its replies, joins its threads and gives
/// its memory back.
#[derive(Debug)]
pub struct Engine {
    pub(crate) thread: EngineThread,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) compiler: Compiler,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) draft: Option<Draft>,
    pub(crate) trace: Option<Trace>,
    pub(crate) notices: Notices,
}

impl Engine {
    /// Starts to describe an engine for a hub id, a folder, a GGUF file or a pack.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    /// Tokenizes the prompt, compiles any grammar, starts the reply, and returns without waiting for
    /// the model. A grammar waits for the step that is under way, unless it has
    /// [memory of its own](EngineBuilder::compiler_memory).
    ///
    /// Whatever prefix the prompt shares with a live request, a conversation or the request before
    /// is not computed again.
    ///
    /// # Errors
    ///
    /// If the prompt is empty or longer than the context, the template rejects the chat, a setting is
    /// out of range, or the grammar does not compile.
    pub fn generate(&self, request: Request) -> Result<Reply> {
        let Encoded { tokens: prompt, left_out, mut generation, .. } = self.encode(&request)?;
        generation.draft = self.draft;
        let matcher_bytes = generation.matcher.as_ref().map_or(0, |it| it.heap_bytes());
        let task = Task::Generate(generation);
        let updates = self.thread.submit(prompt.clone(), task, Some(&request), unbounded())?;
        Ok(Reply::new(updates, prompt, left_out, matcher_bytes))
    }

    /// Starts the reply to a conversation as it is now. Adding the reply to its history is up to
    /// the caller.
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate). The prompt is too long only if the leading system messages
    /// and the last turn are.
    pub fn reply(&self, conversation: &Conversation) -> Result<Reply> {
        self.generate(Request::conversation(conversation))
    }

    /// Finds out whether the engine would take `request`, and returns the length of its prompt.
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate).
    pub fn check(&self, request: &Request) -> Result<usize> {
        self.encode(request).map(|encoded| encoded.tokens.len())
    }

    fn encode(&self, request: &Request) -> Result<Encoded> {
        let encoded = request.encode(&self.tokenizer, self.context())?;
        self.compiler.compile(encoded, &self.tokenizer, Lender::Engine(&self.thread))
    }

    /// Runs `tokens` through the model, for the logits at each position from `from` to the last.
    /// The engine waits for each to be read, and so do any replies that are under way.
    ///
    /// # Errors
    ///
    /// If there are more tokens than the context holds, `from` is not one of their positions, or
    /// the engine is suspended.
    pub fn score(&mut self, tokens: &[u32], from: usize) -> Result<Scores<'_>> {
        check_length(tokens.len(), self.context())?;
        if self.is_suspended() {
            let message = "a suspended engine cannot score: resume it first";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if from >= tokens.len() {
            let message = format!("cannot score from position {from} of {} tokens", tokens.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (task, channel) = (Task::Score { from }, bounded(Scores::QUEUE));
        self.thread.submit(tokens.to_vec(), task, None, channel).map(Scores::new)
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The slower ways of reading or computing that have had to be taken, as lines for the user. An
    /// accelerator can add [one more](EngineBuilder::on_notice) while the engine runs.
    pub fn notices(&self) -> &[String] {
        self.notices.all()
    }

    /// The trace, if one was asked for.
    pub fn trace(&self) -> Option<Trace> {
        self.trace.clone()
    }
}
