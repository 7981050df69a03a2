//! A loaded model, behind blocking calls.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use async_channel::{Receiver, Sender, bounded, unbounded};
use ganglion_runtime::{DenseStatus, Draft, LiveStats, Notices, Task, Update};
use ganglion_trace::Recorder;

use super::{
    lifecycle::Lifecycle,
    reply::{Updates, Vectors},
    request::{Encoded, check_length},
    thread::{EngineThread, lock},
};
use crate::{
    Bytes, Completion, Conversation, EngineBuilder, Error, ModelSource, Pooling, Reply, Request,
    Result, Scores, Stats, Tokenizer,
};

/// A model running inside a memory budget, on threads of its own.
///
/// It can be shared between threads. Dropping it cancels its replies, joins its threads and gives
/// its memory back.
#[derive(Debug)]
pub struct Engine {
    pub(crate) thread: EngineThread,
    pub(crate) tokenizer: Tokenizer,
    /// One grammar at a time has all of it. Without it, the cache of weights lends the memory.
    pub(crate) compiler_memory: Option<Mutex<Bytes>>,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) draft: Option<Draft>,
    pub(crate) recorder: Recorder,
    pub(crate) pooling: Option<Pooling>,
    pub(crate) cache_folder: Option<PathBuf>,
    pub(crate) notices: Notices,
    pub(crate) stats: LiveStats,
    pub(crate) accelerator: Arc<DenseStatus>,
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
        let (mut submitted, updates) = self.task(prompt.clone(), task, Some(&request), unbounded());
        submitted.owner = request.owner();
        self.thread.send(|runtime| runtime.submit(submitted))?;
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

    /// Asks one question, and waits for the whole answer. A string is a user's message.
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate) and [`Reply::finish`].
    pub fn ask(&self, question: impl Into<Request>) -> Result<Completion> {
        self.generate(question.into())?.finish()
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
        let mut encoded = request.encode(&self.tokenizer, self.context())?;
        let Some(compile) = encoded.take_compiler(&self.tokenizer) else { return Ok(encoded) };
        let matcher = match &self.compiler_memory {
            Some(reserved) => compile(lock(reserved).to_usize()),
            None => self.thread.call(|runtime| runtime.lend_to_compiler(compile))?,
        };
        encoded.generation.matcher = Some(Box::new(matcher.map_err(Error::grammar)?));
        Ok(encoded)
    }

    /// Runs `tokens` through the model, for the logits at each position from `from` to the last.
    /// The engine waits for each to be read, and so do any replies that are under way.
    ///
    /// With a replaced [predictor](crate::Stage::Predict), each position after `from` has a step of
    /// its own, so that the logits are those that a reply would have had.
    ///
    /// # Errors
    ///
    /// If there are more tokens than the context holds, `from` is not one of their positions, or
    /// the engine is suspended.
    pub fn score(&mut self, tokens: &[u32], from: usize) -> Result<Scores<'_>> {
        self.start_scoring(tokens, from, Task::Score { from })
    }

    pub(crate) fn start_scoring(
        &mut self,
        tokens: &[u32],
        from: usize,
        task: Task,
    ) -> Result<Scores<'_>> {
        check_length(tokens.len(), self.context())?;
        if self.is_suspended() {
            let message = "a suspended engine cannot score: resume it first";
            return Err(Error::invalid(message));
        }
        if from >= tokens.len() {
            let message = format!("cannot score from position {from} of {} tokens", tokens.len());
            return Err(Error::invalid(message));
        }
        let (submitted, updates) = self.task(tokens.to_vec(), task, None, bounded(Scores::QUEUE));
        self.thread.send(|runtime| runtime.submit(submitted)).map(|()| Scores::new(updates))
    }

    /// Sends the runtime tasks that each give a vector. They arrive together, and so share their steps.
    pub(super) fn submit_all(
        &self,
        tasks: Vec<(Vec<u32>, Task)>,
        origin: Option<&Request>,
    ) -> Result<Vectors> {
        let tasks =
            tasks.into_iter().map(|(prompt, task)| self.task(prompt, task, origin, unbounded()));
        let (submitted, updates): (Vec<_>, _) = tasks.unzip();
        self.thread.send(|runtime| submitted.into_iter().for_each(|it| runtime.submit(it)))?;
        Ok(Vectors::new(updates))
    }

    /// Both ends of a request to the runtime, which is queued as its `origin` says if it has one.
    fn task(
        &self,
        prompt: Vec<u32>,
        task: Task,
        origin: Option<&Request>,
        (updates, receiver): (Sender<Update>, Receiver<Update>),
    ) -> (ganglion_runtime::Request, Updates) {
        let cancel = self.thread.cancel_flag();
        let request = ganglion_runtime::Request {
            prompt,
            task,
            updates,
            cancel: cancel.clone(),
            priority: origin.map(|it| it.priority).unwrap_or_default(),
            owner: None,
            client: origin.and_then(|it| it.client.clone()),
        };
        (
            request,
            Updates { receiver: Box::pin(receiver), cancel, panic: self.thread.panic.clone() },
        )
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The slower ways of reading or computing that have had to be taken, as lines for the user.
    /// [More](EngineBuilder::on_notice) can come while the engine runs.
    pub fn notices(&self) -> &[String] {
        self.notices.all()
    }

    /// What it has done so far, and the memory that it holds, as of its last step. This never waits.
    pub fn stats(&self) -> Stats {
        self.stats.get()
    }

    /// The speeds of its GPU, as measured when it started, if it has opened one.
    #[cfg(feature = "gpu")]
    pub fn gpu_rates(&self) -> Option<crate::GpuRates> {
        self.accelerator.gpu_rates()
    }

    /// How much of the work so far an [accelerator](EngineBuilder::dense) has done, from 0 to 1. For
    /// an NPU that is of the feed-forward work, and for a GPU of all the matrix products.
    pub fn accelerated_share(&self) -> f64 {
        self.accelerator.share()
    }
}
