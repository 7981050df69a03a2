//! The thread that waits for the accelerator, so that no worker has to.
//!
//! It sleeps on a channel between submissions. Sessions are loaded and unloaded on the caller's thread,
//! between steps.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
};

use async_channel::{Receiver, Sender, bounded};
use ganglion_npu::{DenseBackend, Error};
use ganglion_trace::Recorder;

use super::Submission;
use crate::error::panic_message;

/// A submission on its way back, and why its outputs mean nothing if they do.
pub(super) type Returned = (Box<Submission>, Result<(), String>);

#[derive(Clone)]
struct Backend(Arc<Mutex<Option<Box<dyn DenseBackend>>>>);

impl Backend {
    fn call<T>(
        &self,
        call: impl FnOnce(&mut dyn DenseBackend) -> Result<T, Error>,
    ) -> Result<T, String> {
        let mut backend = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let backend = backend.as_deref_mut().ok_or("the dense back end has been closed")?;
        guard(|| call(backend))?.map_err(|cause| cause.to_string())
    }
}

/// Dropping it ends the thread, and then drops the back end with its sessions.
pub(super) struct Driver {
    backend: Backend,
    requests: Sender<Box<Submission>>,
    results: Receiver<Returned>,
    thread: Option<JoinHandle<()>>,
}

impl Driver {
    /// Its thread and its row in a trace are named for the `queue`.
    pub fn spawn(
        backend: Box<dyn DenseBackend>,
        queue: &'static str,
        recorder: Recorder,
    ) -> io::Result<Self> {
        let backend = Backend(Arc::new(Mutex::new(Some(backend))));
        let ((requests, inbox), (outbox, results)) = (bounded::<Box<Submission>>(1), bounded(1));
        let own = backend.clone();
        let serve = move || {
            while let Ok(mut submission) = inbox.recv_blocking() {
                let outcome = own.call(|backend| submission.compute(backend, queue, &recorder));
                _ = outbox.try_send((submission, outcome));
            }
        };
        let thread = thread::Builder::new().name(format!("ganglion {queue}")).spawn(serve)?;
        Ok(Self { backend, requests, results, thread: Some(thread) })
    }

    /// Calls the back end, which must be idle. A panic comes back as an error.
    pub fn call<T>(
        &self,
        call: impl FnOnce(&mut dyn DenseBackend) -> Result<T, Error>,
    ) -> Result<T, String> {
        self.backend.call(call)
    }

    /// Starts on a submission, and returns at once.
    pub fn send(&self, submission: Box<Submission>) {
        _ = self.requests.try_send(submission);
    }

    /// The submission, if it is back.
    pub fn poll(&self) -> Option<Returned> {
        self.results.try_recv().ok()
    }

    /// Blocks until the submission is back.
    pub fn wait(&self) -> Option<Returned> {
        self.results.recv_blocking().ok()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.requests.close();
        _ = self.thread.take().map(JoinHandle::join);
        let backend = self.backend.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        _ = guard(|| drop(backend));
    }
}

/// Runs a back end's code, whose panic is no more than a failure of its own.
pub(super) fn guard<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(|payload| format!("the dense back end panicked: {}", panic_message(&*payload)))
}
