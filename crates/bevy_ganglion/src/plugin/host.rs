//! The thread that loads the engine, and makes its blocking calls on the app's behalf.
//!
//! It does jobs in the order that they were sent, and sleeps between them. Replies do not pass
//! through it: once one has started, the app reads it straight from the engine.

use std::{
    path::{Path, PathBuf},
    thread,
};

use async_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use bevy_ecs::entity::Entity;
use ganglion_runtime::{Hold, Interrupt};

use super::{ConversationSaved, LoadProgress, LoadStage, ModelLoaded, ganglion::Limits};
use crate::{
    Budget, Cancel, Conversation, Engine, EngineBuilder, Error, ErrorKind, Reply, Request,
    Restored, RestoredCache, Result,
    engine::thread::{JoinOnDrop, PanicMessage},
};

pub enum Job {
    Reply(Box<Request>, Sender<Result<Reply>>),
    Restore(PathBuf, Sender<Result<Restored>>),
    Save(Entity, Box<Conversation>, PathBuf),
    /// This and `Suspend` stop the step at once, even if a save is waiting for it ahead of them.
    SetMemory(Budget, Hold),
    SetSpeedLimit(Option<f32>),
    Suspend(Hold),
    Resume,
}

pub enum News {
    Progress(LoadProgress),
    Loaded(Limits, ModelLoaded),
    Failed(Error),
    Budget(Result<Limits>),
    Saved(ConversationSaved),
}

/// The app's end of the thread. Dropping it ends any load, lets saves finish, and joins.
#[derive(Debug)]
pub struct Host {
    jobs: Sender<Job>,
    news: Receiver<News>,
    loading: Cancel,
    pub interrupt: Interrupt,
    _thread: JoinOnDrop,
}

impl Host {
    pub fn spawn(builder: EngineBuilder) -> Self {
        let ((jobs, inbox), (outbox, news)) = (unbounded(), unbounded());
        let (loading, own_outbox) = (builder.callbacks.cancel.clone(), outbox.clone());
        let interrupt = builder.config.interrupt.clone();
        let run = move || serve(builder, &inbox, &own_outbox);
        let thread = thread::Builder::new().name("ganglion host".into()).spawn(run);
        if let Err(cause) = &thread {
            let message = format!("cannot start the plugin's thread: {cause}");
            _ = outbox.try_send(News::Failed(Error::new(ErrorKind::System, message)));
        }
        Self { jobs, news, loading, interrupt, _thread: JoinOnDrop(thread.ok()) }
    }

    pub fn send(&self, job: Job) {
        _ = self.jobs.try_send(job);
    }

    /// Sends a job that has an answer.
    pub fn ask<T>(&self, job: impl FnOnce(Sender<Result<T>>) -> Job) -> Answer<T> {
        let (sender, receiver) = bounded(1);
        self.send(job(sender));
        Answer(receiver)
    }

    pub fn news(&self) -> Option<News> {
        self.news.try_recv().ok()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.loading.cancel();
        self.jobs.close();
    }
}

/// The result of a job, some day. Dropping it withdraws the job.
#[derive(Debug)]
pub struct Answer<T>(Receiver<Result<T>>);

impl<T> Answer<T> {
    pub fn take(&self) -> Option<Result<T>> {
        match self.0.try_recv() {
            Ok(result) => Some(result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Closed) => Some(Err(PanicMessage::default().error())),
        }
    }
}

fn serve(builder: EngineBuilder, inbox: &Receiver<Job>, outbox: &Sender<News>) {
    // The engine's threads are started from this one, and so give way to the app's too.
    ganglion_plan::yield_to_host();
    let tell = |news| _ = outbox.try_send(news);
    let loaded = catch_panic(|| load(builder, outbox));
    let engine = || loaded.as_ref().map_err(Error::clone);
    tell(engine().map_or_else(News::Failed, loaded_news));

    while let Ok(job) = inbox.recv_blocking() {
        match job {
            Job::Save(entity, conversation, path) => {
                let result = catch_panic(|| save(engine().ok(), &conversation, &path));
                tell(News::Saved(ConversationSaved { entity, path, result }));
            }
            // The app has gone, and only its saves still matter.
            _ if inbox.is_closed() => {}
            Job::Reply(request, answer) => fulfil(&answer, || engine()?.generate(*request)),
            Job::Restore(path, answer) => fulfil(&answer, || restore(engine().ok(), &path)),
            Job::SetMemory(budget, _hold) => {
                let set = |engine: &Engine| engine.set_memory(budget).map(|()| limits(engine));
                tell(News::Budget(engine().and_then(set)));
            }
            // These fail only if there is no engine to control, which its replies will report.
            Job::SetSpeedLimit(limit) => _ = engine().and_then(|it| it.set_speed_limit(limit)),
            Job::Suspend(_hold) => _ = engine().and_then(Engine::suspend),
            Job::Resume => _ = engine().and_then(Engine::resume),
        }
    }
}

fn load(mut builder: EngineBuilder, outbox: &Sender<News>) -> Result<Engine> {
    let reporter = |stage| {
        let outbox = outbox.clone();
        move |done, total| _ = outbox.try_send(News::Progress(LoadProgress { stage, done, total }))
    };
    builder.callbacks.also_report(reporter(LoadStage::Converting), reporter(LoadStage::Reading));
    builder.build()
}

fn loaded_news(engine: &Engine) -> News {
    let mut notices = engine.notices().to_vec();
    if !engine.tokenizer().has_template() {
        notices.push("the model has no chat template, so conversations are run raw".into());
    }
    News::Loaded(limits(engine), ModelLoaded { notices })
}

fn limits(engine: &Engine) -> Limits {
    Limits { memory: engine.memory(), context: engine.context() }
}

/// The messages are saved even if the engine never started, or has stopped.
fn save(engine: Option<&Engine>, conversation: &Conversation, path: &Path) -> Result<()> {
    match engine.map(|engine| engine.save(conversation, path)) {
        Some(Err(error)) if error.kind() != ErrorKind::Stopped => Err(error),
        Some(Ok(())) => Ok(()),
        _ => conversation.write(path),
    }
}

fn restore(engine: Option<&Engine>, path: &Path) -> Result<Restored> {
    let bare = |conversation| Restored { conversation, cache: RestoredCache::NoModel };
    engine.map_or_else(|| Conversation::read(path).map(bare), |engine| engine.restore(path))
}

fn fulfil<T>(answer: &Sender<Result<T>>, work: impl FnOnce() -> Result<T>) {
    if !answer.is_closed() {
        _ = answer.try_send(catch_panic(work));
    }
}

/// A panic is one job's error, and the jobs behind it are still done.
fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    PanicMessage::default().catch(work).flatten()
}
