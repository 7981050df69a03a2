//! The thread that makes every call to the back end, so that no worker blocks on it, and a hung call hangs no
//! other thread.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
    time::Duration,
};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use ganglion_npu::{DenseBackend, Error};

use crate::{error::panic_message, queues::DenseStatus};

/// Opening a back end or loading a block may compile a graph, so its time-out is multiplied by this.
pub(super) const COMPILING: u32 = 12;

type Backend = Option<Box<dyn DenseBackend>>;

/// Dropping it drops the back end with its sessions, and ends the thread.
pub(super) struct Driver {
    calls: Sender<Box<dyn FnOnce(&mut Backend) + Send>>,
    timeout: Duration,
    status: Arc<DenseStatus>,
}

/// A call that is under way.
pub(super) struct Pending<T>(Receiver<Result<T, String>>);

impl<T> Pending<T> {
    pub fn is_over(&self) -> bool {
        !self.0.is_empty()
    }
}

impl Driver {
    pub fn spawn(timeout: Duration, status: Arc<DenseStatus>) -> Result<Self, String> {
        let (calls, inbox) = bounded::<Box<dyn FnOnce(&mut Backend) + Send>>(1);
        let serve = move || {
            let mut backend = None;
            inbox.into_iter().for_each(|call| call(&mut backend));
        };
        let spawned = thread::Builder::new().name("ganglion npu".into()).spawn(serve);
        spawned.map_err(|cause| format!("cannot start the accelerator's thread: {cause}"))?;
        Ok(Self { calls, timeout, status })
    }

    /// Takes on the back end that `open` gives, and returns its name. The outer error is a panic or a hang.
    pub fn open(
        &self,
        open: impl FnOnce() -> Result<Box<dyn DenseBackend>, Error> + Send + 'static,
    ) -> Result<Result<String, Error>, String> {
        self.wait(
            self.send(|own| open().map(|backend| own.insert(backend).name().to_owned())),
            COMPILING,
        )
    }

    /// Starts a `call`, and returns at once.
    pub fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut dyn DenseBackend) -> T + Send + 'static,
    ) -> Pending<T> {
        self.send(|backend| call(backend.as_deref_mut().expect("the back end has been opened")))
    }

    /// Waits for a call, for up to this many `timeouts`. A panic or a hang is an error.
    pub fn wait<T>(&self, Pending(result): Pending<T>, timeouts: u32) -> Result<T, String> {
        let timeout = self.timeout.saturating_mul(timeouts);
        result.recv_timeout(timeout).map_err(|cause| match cause {
            RecvTimeoutError::Timeout => {
                self.status.note_hang();
                format!("the dense back end did not answer for {timeout:?}")
            }
            RecvTimeoutError::Disconnected => "the accelerator's thread has ended".into(),
        })?
    }

    fn send<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Backend) -> T + Send + 'static,
    ) -> Pending<T> {
        let (report, result) = bounded(1);
        _ = self.calls.try_send(Box::new(move |backend| {
            let outcome = catch_unwind(AssertUnwindSafe(|| call(backend)));
            _ = report.send(outcome.map_err(|payload| {
                format!("the dense back end panicked: {}", panic_message(&*payload))
            }));
        }));
        Pending(result)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !self.status.has_hung() {
            _ = self.wait(self.send(|backend| *backend = None), 1);
        }
    }
}
