//! The thread that loads a model's engine, and makes its blocking calls on the app's behalf.
//!
//! It does jobs in the order that they were sent, and sleeps between them. Replies do not pass
//! through it: once one has started, the app reads it straight from the engine.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use async_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use bevy_ecs::resource::Resource;
use ganglion_runtime::Workers;

use crate::{
    Engine, Error, ErrorKind, Result,
    engine::thread::{JoinOnDrop, PanicMessage, lock},
};

/// What a host thread holds.
pub struct Hosted {
    /// The engine, or why there is none.
    pub engine: Result<Engine>,
    pub workers: Workers,
}

impl Hosted {
    /// Drops the engine, which ends its replies and frees its memory.
    pub fn unload(&mut self) {
        self.engine = Err(no_model());
    }

    pub fn engine(&self) -> Result<&Engine> {
        self.engine.as_ref().map_err(Error::clone)
    }
}

type Job = Box<dyn FnOnce(&mut Hosted) + Send>;

/// What all the hosts of an app share.
///
/// A host's thread ends once its model has gone and its jobs are done. It is joined by a later
/// frame, or else when the last clone of this is dropped with the app, so a despawn never waits.
#[derive(Resource, Clone, Debug, Default)]
pub struct Hosts {
    threads: Arc<Mutex<Vec<JoinOnDrop>>>,
    workers: Workers,
}

impl Hosts {
    pub fn join_finished(&self) {
        lock(&self.threads).retain(|thread| thread.0.as_ref().is_some_and(|it| !it.is_finished()));
    }
}

/// The app's end of the thread.
#[derive(Debug)]
pub struct Host {
    jobs: Sender<Job>,
    /// Holds the jobs until the thread is started.
    inbox: Option<Receiver<Job>>,
    /// Why the thread could not be started, if it could not.
    pub failure: Option<Error>,
    /// After `jobs`, which has to be closed before the thread can be joined.
    hosts: Option<Hosts>,
}

impl Default for Host {
    fn default() -> Self {
        let (jobs, inbox) = unbounded();
        Self { jobs, inbox: Some(inbox), failure: None, hosts: None }
    }
}

impl Host {
    /// Starts the thread, unless that has been done.
    pub fn start(&mut self, hosts: &Hosts) {
        let Some(inbox) = self.inbox.take() else { return };
        let workers = hosts.workers.clone();
        match thread::Builder::new()
            .name("ganglion host".into())
            .spawn(move || serve(&inbox, workers))
        {
            Ok(thread) => {
                lock(&hosts.threads).push(JoinOnDrop(Some(thread)));
                self.hosts = Some(hosts.clone());
            }
            Err(cause) => {
                let message = format!("cannot start the plugin's thread: {cause}");
                self.failure = Some(Error::new(ErrorKind::System, message));
            }
        }
    }

    pub fn send(&self, job: impl FnOnce(&mut Hosted) + Send + 'static) {
        _ = self.jobs.try_send(Box::new(job));
    }

    /// Sends a job that has an answer. Dropping that withdraws the job.
    pub fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Hosted) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        let (sender, answer) = Answer::channel();
        self.send(move |hosted| {
            if !sender.is_closed() {
                _ = sender.try_send(catch_panic(|| job(hosted)));
            }
        });
        answer
    }
}

/// The pending result of a job.
#[derive(Debug)]
pub struct Answer<T>(Receiver<Result<T>>);

impl<T> Answer<T> {
    pub fn channel() -> (Sender<Result<T>>, Self) {
        let (sender, receiver) = bounded(1);
        (sender, Self(receiver))
    }

    pub fn take(&self) -> Option<Result<T>> {
        match self.0.try_recv() {
            Ok(result) => Some(result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Closed) => Some(Err(PanicMessage::default().error())),
        }
    }
}

fn serve(inbox: &Receiver<Job>, workers: Workers) {
    // The engine's threads are started from this one, and so give way to the app's too.
    ganglion_plan::yield_to_host();
    let mut hosted = Hosted { engine: Err(no_model()), workers };
    while let Ok(job) = inbox.recv_blocking() {
        job(&mut hosted);
    }
}

/// A panic is one job's error, and the jobs behind it are still done.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    PanicMessage::default().catch(work).flatten()
}

fn no_model() -> Error {
    Error::invalid("no model is loaded: load one first")
}
