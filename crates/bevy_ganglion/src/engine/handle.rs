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
    /// Reserved for compiling one grammar at a time. Without it, the weight cache lends the memory.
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
    /// Returns a builder for a model: a Hugging Face id, a folder, a GGUF file or a pack.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    /// Tokenizes the prompt, compiles any grammar and starts the reply. It does not wait for any tokens.
    ///
    /// Compiling a grammar waits for the engine's current step, unless you have set
    /// [`compiler_memory`](EngineBuilder::compiler_memory).
    ///
    /// Prefix caching is automatic: a prefix shared with a running request, a conversation or the
    /// previous request is not computed again.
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

    /// Starts the reply to a conversation's current history. It is up to you to append the finished
    /// reply, with [`Completion::turn`].
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate). Old turns are left out as needed, so the prompt is too long
    /// only if the leading system messages and the last turn do not fit.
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

    /// Validates `request` without starting a reply, and returns the number of tokens in its prompt.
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

    /// Runs `tokens` through the model, and yields the logits at each position from `from` to the last. The engine,
    /// including any replies in progress, pauses until you have read each position's logits.
    ///
    /// With a custom [predictor](crate::Stage::Predict), each position after `from` is computed in its
    /// own step, so that the logits match those of decoding.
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

    /// Builds a runtime request and the receiver of its updates. It takes its priority and client from `origin`.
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

    /// Messages for the user about fallbacks that the engine has taken, such as running without direct
    /// I/O. More can [arise](EngineBuilder::on_notice) while the engine runs.
    pub fn notices(&self) -> &[String] {
        self.notices.all()
    }

    /// The engine's counters and memory use, as of its last step. This never blocks.
    pub fn stats(&self) -> Stats {
        self.stats.get()
    }

    /// The GPU's speeds, as measured at start-up, or `None` if the engine uses no GPU.
    #[cfg(feature = "gpu")]
    pub fn gpu_rates(&self) -> Option<crate::GpuRates> {
        self.accelerator.gpu_rates()
    }

    /// The fraction of the work so far that an [accelerator](EngineBuilder::dense) has done.
    ///
    /// For an NPU it is a fraction of the feed-forward work, and for a GPU of all matrix products.
    pub fn accelerated_share(&self) -> f64 {
        self.accelerator.share()
    }
}
