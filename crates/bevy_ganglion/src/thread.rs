//! The thread that the engine's world lives on, and the channels that reach it.
//!
//! The thread steps the runtime while any request is live, and otherwise blocks on its channel.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use ganglion_runtime::{Priority, Request, Runtime, Task, Update};

use crate::{Cancel, Error, ErrorKind, Result};

/// The owner of the thread. Dropping it cancels every request and joins.
#[derive(Debug)]
pub(crate) struct EngineThread {
    // Fields drop in order: closing the channel ends the thread, and then it can be joined.
    requests: Sender<Request>,
    _thread: JoinOnDrop,
    live: Mutex<Vec<Weak<AtomicBool>>>,
    fate: Fate,
}

impl EngineThread {
    /// Starts the thread, and waits for it to `load` the runtime. Returns the runtime's notices.
    pub fn spawn(
        load: impl FnOnce() -> Result<Runtime> + Send + 'static,
    ) -> Result<(Self, Vec<String>)> {
        let (requests, inbox) = unbounded();
        let (report, loaded) = bounded(1);
        let fate = Fate::default();
        let own_fate = fate.clone();
        let run = move || match own_fate.guard(load).flatten() {
            Ok(mut runtime) => {
                _ = report.send(Ok(runtime.notices().to_vec()));
                // The runtime outlives the guard, so a panic is on record before any channel closes.
                _ = own_fate.guard(|| serve(&mut runtime, &inbox));
            }
            Err(error) => _ = report.send(Err(error)),
        };
        let thread =
            thread::Builder::new().name("ganglion".into()).spawn(run).map_err(|cause| {
                Error::new(
                    ErrorKind::System,
                    format_args!("cannot start the engine's thread: {cause}"),
                )
            })?;
        let this =
            Self { requests, _thread: JoinOnDrop(Some(thread)), live: Mutex::default(), fate };
        let notices = loaded.recv().map_err(|_| this.fate.error())??;
        Ok((this, notices))
    }

    /// Sends a request, whose news will come through `channel`.
    pub fn submit(
        &self,
        prompt: Vec<u32>,
        task: Task,
        channel: (async_channel::Sender<Update>, async_channel::Receiver<Update>),
    ) -> Result<Updates> {
        let (updates, receiver) = channel;
        let cancel = Cancel::new();
        let mut live = self.live.lock().unwrap_or_else(PoisonError::into_inner);
        live.retain(|flag| flag.strong_count() > 0);
        live.push(Arc::downgrade(&cancel.0));
        let request = Request {
            prompt,
            task,
            updates,
            cancel: cancel.0.clone().into(),
            priority: Priority::Normal,
            owner: None,
        };
        self.requests.send(request).map_err(|_| self.fate.error())?;
        Ok(Updates { receiver, cancel, fate: self.fate.clone() })
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        let live = self.live.get_mut().unwrap_or_else(PoisonError::into_inner);
        live.iter().filter_map(Weak::upgrade).for_each(|flag| flag.store(true, Ordering::Relaxed));
    }
}

fn serve(runtime: &mut Runtime, inbox: &Receiver<Request>) {
    while let Ok(request) = inbox.recv() {
        runtime.submit(request);
        while runtime.step() {
            inbox.try_iter().for_each(|request| runtime.submit(request));
        }
    }
}

/// The receiving end of one request. Dropping it cancels the request.
#[derive(Debug)]
pub(crate) struct Updates {
    receiver: async_channel::Receiver<Update>,
    pub cancel: Cancel,
    fate: Fate,
}

impl Updates {
    /// Waits for the next update, which is never [`Update::Failed`].
    pub fn next(&self) -> Result<Update> {
        match self.receiver.recv_blocking().map_err(|_| self.fate.error())? {
            Update::Failed(error) => Err(Error::runtime(error)),
            update => Ok(update),
        }
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

/// The message of the panic that ended the thread, if one has.
#[derive(Clone, Debug, Default)]
struct Fate(Arc<OnceLock<String>>);

impl Fate {
    fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
            self.0.get_or_init(|| message_of(&*panic).to_owned());
            self.error()
        })
    }

    fn error(&self) -> Error {
        let cause = self.0.get().map_or("its thread has ended", String::as_str);
        let message = format!("the engine has stopped on a bug ({cause}): please report it");
        Error::new(ErrorKind::Stopped, message)
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}

#[derive(Debug)]
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        _ = self.0.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_on_the_thread_comes_back_as_an_error() {
        let error = EngineThread::spawn(|| panic!("layer {} is on fire", 3)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stopped);
        assert!(error.to_string().contains("layer 3 is on fire"), "{error}");
    }
}
