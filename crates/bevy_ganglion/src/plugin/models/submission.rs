//! Work for whichever model is there.
//!
//! It waits until a model is ready, and can be sent again if that one is replaced. So no prompt is
//! lost to a load, a switch or an unload.

use std::{fmt::Debug, mem, sync::Arc, task::Poll};

pub use super::load::Epoch;
use super::{LanguageModel, ModelState, Script, host::Answer};
use crate::{Engine, Error, Reply, Request, Result, engine::thread::lock};

/// What a model can be asked to start.
pub trait Task: Debug + Send + Sync + 'static {
    /// What its result is then read from.
    type Running: Debug + Send + Sync;

    /// Runs on the host's thread.
    fn start(&self, engine: &Engine) -> Result<Self::Running>;

    /// Runs in the frame.
    fn start_scripted(&self, script: &mut Script) -> Result<Self::Running>;
}

impl Task for Request {
    type Running = Reply;

    fn start(&self, engine: &Engine) -> Result<Reply> {
        engine.generate(self.clone())
    }

    fn start_scripted(&self, script: &mut Script) -> Result<Reply> {
        script.reply(&self.messages())
    }
}

/// A [`Task`] on its way. Dropping it cancels the task.
#[derive(Debug)]
pub struct Submission<T: Task> {
    pub task: Arc<T>,
    phase: Phase<T::Running>,
    /// Of the model that it was sent to.
    pub epoch: Epoch,
}

#[derive(Debug)]
enum Phase<R> {
    Queued,
    Starting(Answer<R>),
    Running(Box<R>),
    Failed(Error),
}

impl<T: Task> Submission<T> {
    pub fn new(task: T) -> Self {
        Self { task: Arc::new(task), phase: Phase::Queued, epoch: Epoch::default() }
    }

    /// Sends it to `model` if it is queued and that is ready, and gives what it has started.
    pub fn poll(&mut self, model: Result<&LanguageModel>) -> Poll<Result<&mut T::Running>> {
        if matches!(self.phase, Phase::Queued) {
            self.phase = model.map_or_else(Phase::Failed, |model| self.send(model));
        }
        if let Phase::Starting(answer) = &self.phase
            && let Some(result) = answer.take()
        {
            self.phase = Phase::started(result);
        }
        match &mut self.phase {
            Phase::Queued | Phase::Starting(_) => Poll::Pending,
            Phase::Running(running) => Poll::Ready(Ok(running)),
            Phase::Failed(error) => Poll::Ready(Err(error.clone())),
        }
    }

    pub fn running(&self) -> Option<&T::Running> {
        if let Phase::Running(running) = &self.phase { Some(running) } else { None }
    }

    /// Takes it back from its model, with whatever it has started, and queues it again.
    pub fn withdraw(&mut self) -> Option<T::Running> {
        let Phase::Running(running) = mem::replace(&mut self.phase, Phase::Queued) else {
            return None;
        };
        Some(*running)
    }

    /// Queues it again if its model has been unloaded or replaced.
    pub fn follow_switch(&mut self) {
        if self.epoch.is_over() {
            self.withdraw();
        }
    }

    fn send(&mut self, model: &LanguageModel) -> Phase<T::Running> {
        self.epoch = model.epoch();
        match (model.state(), model.script()) {
            (ModelState::Unloaded | ModelState::Loading(_), _) => Phase::Queued,
            (ModelState::Failed(error), _) => Phase::Failed(error.clone()),
            (ModelState::Ready, Some(script)) => {
                Phase::started(self.task.start_scripted(&mut lock(script)))
            }
            (ModelState::Ready, None) => {
                let task = Arc::clone(&self.task);
                Phase::Starting(model.host.ask(move |hosted| task.start(hosted.engine()?)))
            }
        }
    }
}

impl<R> Phase<R> {
    fn started(result: Result<R>) -> Self {
        result.map_or_else(Self::Failed, |running| Self::Running(Box::new(running)))
    }
}
