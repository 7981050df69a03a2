//! The thread that the engine's world lives on, and the channel that reaches it.
//!
//! The thread steps the runtime when a step is due. Otherwise it fills the cache, and then blocks on its
//! channel.

use std::{
    any::Any,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        Mutex,
        MutexGuard,
        OnceLock,
        PoisonError,
        // Unlike `async_channel`, it can wait with a timeout.
        mpsc::{Receiver, Sender, channel},
    },
    task::Wake,
    thread::{self, JoinHandle},
    time::Instant,
};

use ganglion_runtime::{Interrupt, Runtime};

use crate::{Cancel, Error, ErrorKind, Result};

/// The owner of the thread. Dropping it cancels every request and joins.
#[derive(Debug)]
pub(crate) struct EngineThread {
    commands: Sender<Command>,
    interrupt: Interrupt,
    pub panic: PanicMessage,
    _thread: JoinOnDrop,
}

/// What the thread does between two steps.
enum Command {
    Call(Box<dyn FnOnce(&mut Runtime) + Send>),
    Wake,
    Stop,
}

/// Has the thread take a step, so that it sees what has been cancelled.
struct StepWaker(Sender<Command>);

impl Wake for StepWaker {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(Command::Wake);
    }
}

impl EngineThread {
    /// Starts the thread, and waits for it to `load` a runtime that heeds `interrupt`.
    pub fn spawn(
        interrupt: Interrupt,
        load: impl FnOnce() -> Result<Runtime> + Send + 'static,
    ) -> Result<Self> {
        let (commands, inbox) = channel();
        let (report, loaded) = channel();
        let panic = PanicMessage::default();
        let (own_panic, inherit_yield) = (panic.clone(), ganglion_plan::inherit_yield());
        let load = || {
            inherit_yield();
            load()
        };
        let run = move || match own_panic.catch(load).flatten() {
            Ok(mut runtime) => {
                _ = report.send(Ok(()));
                // The runtime outlives the catch, so a panic is on record before any channel closes.
                _ = own_panic.catch(|| serve(&mut runtime, &inbox));
            }
            Err(error) => _ = report.send(Err(error)),
        };
        let thread =
            thread::Builder::new().name("ganglion".into()).spawn(run).map_err(|cause| {
                Error::new(ErrorKind::System, format!("cannot start the engine's thread: {cause}"))
            })?;
        let _thread = JoinOnDrop(Some(thread));
        let this = Self { commands, interrupt, panic, _thread };
        loaded.recv().map_err(|_| this.panic.error())??;
        Ok(this)
    }

    /// A flag for a request. Raising it wakes the thread, which may be suspended or rate-limited.
    pub fn cancel_flag(&self) -> Cancel {
        Cancel::waking(Arc::new(StepWaker(self.commands.clone())).into())
    }

    /// Has `work` done after the step in progress.
    pub fn send(&self, work: impl FnOnce(&mut Runtime) + Send + 'static) -> Result<()> {
        self.commands.send(Command::Call(Box::new(work))).map_err(|_| self.panic.error())
    }

    /// As [`send`](Self::send), and waits for the result.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runtime) -> T + Send + 'static,
    ) -> Result<T> {
        self.ask(work)?.recv().map_err(|_| self.panic.error())
    }

    /// As [`call`](Self::call), but the step in progress gives up within a layer.
    pub fn interrupt(&self, work: impl FnOnce(&mut Runtime) + Send + 'static) -> Result<()> {
        let answer = self.ask(work)?;
        self.interrupt.raise();
        answer.recv().map_err(|_| self.panic.error())
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runtime) -> T + Send + 'static,
    ) -> Result<Receiver<T>> {
        let (sender, answer) = channel();
        self.send(move |runtime| _ = sender.send(work(runtime))).map(|()| answer)
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Stop);
        self.interrupt.raise();
    }
}

fn serve(runtime: &mut Runtime, inbox: &Receiver<Command>) {
    let mut is_last_step = false;
    while !is_last_step {
        let first = match runtime.next_step() {
            Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
            None => {
                let mut while_filling =
                    iter::from_fn(|| runtime.fill().then(|| inbox.try_recv().ok()));
                while_filling
                    .find_map(|command| command)
                    .or_else(|| Some(inbox.recv().unwrap_or(Command::Stop)))
            }
        };
        for command in first.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Call(work) => work(runtime),
                Command::Wake => {}
                Command::Stop => {
                    // One more step tells each reply.
                    runtime.cancel_all();
                    is_last_step = true;
                }
            }
        }
        runtime.step();
    }
    // A caller that wants this error has already called `finish_recording`.
    _ = runtime.finish_recording();
}

/// The message of the panic that ended a thread, if one has.
#[derive(Clone, Debug, Default)]
pub(crate) struct PanicMessage(Arc<OnceLock<String>>);

impl PanicMessage {
    pub fn catch<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
            self.0.get_or_init(|| message_of(&*panic).to_owned());
            self.error()
        })
    }

    /// What a call to the thread fails with once it has ended.
    pub fn error(&self) -> Error {
        let cause = self.0.get().map_or("its thread has ended", String::as_str);
        let message = format!(
            "the engine has stopped ({cause}): unless a custom policy caused this, please report it"
        );
        Error::new(ErrorKind::Stopped, message)
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}

/// Locks a mutex whose value is still sound after a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct JoinOnDrop(pub Option<JoinHandle<()>>);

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
        let load = || panic!("layer {} is on fire", 3);
        let error = EngineThread::spawn(Interrupt::default(), load).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stopped);
        assert!(error.to_string().contains("layer 3 is on fire"), "{error}");
    }
}
