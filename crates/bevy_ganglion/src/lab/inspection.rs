//! Reading the engine's world from outside, between two steps.

use std::fmt;

use async_channel::{Receiver, TryRecvError};
use bevy_ecs::prelude::*;

use crate::{Engine, Error, Result, engine::thread::PanicMessage};

/// The pending result of [`Engine::inspect`].
#[must_use]
pub struct Inspection<T> {
    result: Receiver<Result<T>>,
    panic: PanicMessage,
}

impl<T> fmt::Debug for Inspection<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspection").finish_non_exhaustive()
    }
}

impl Engine {
    /// Runs a read-only `system` on the engine's ECS world after the current step. This call does not
    /// block. The components to read are in the [lab's prelude](crate::lab::prelude).
    ///
    /// ```no_run
    /// use bevy_ganglion::lab::prelude::*;
    ///
    /// # let engine = Engine::builder("granite.pack").build()?;
    /// let used = |segments: Query<&Segment>| segments.iter().map(Segment::used).sum::<u64>();
    /// let bytes: u64 = engine.inspect(used).wait()?;
    /// # Ok::<(), bevy_ganglion::Error>(())
    /// ```
    ///
    /// A system that writes does not compile:
    ///
    /// ```compile_fail
    /// # use bevy_ganglion::lab::prelude::*;
    /// # fn wrong(engine: Engine) {
    /// let _: Inspection<()> = engine.inspect(|heats: Query<&mut Heat>| {});
    /// # }
    /// ```
    pub fn inspect<T: Send + 'static, M>(
        &self,
        system: impl IntoSystem<(), T, M, System: ReadOnlySystem>,
    ) -> Inspection<T> {
        let (system, (sender, result)) =
            (IntoSystem::into_system(system), async_channel::bounded(1));
        // If the engine has stopped, the channel closes, and the result says why.
        _ = self.thread.send(move |runtime| {
            _ = sender.try_send(runtime.inspect(system).map_err(Error::runtime));
        });
        Inspection { result, panic: self.thread.panic.clone() }
    }
}

impl<T> Inspection<T> {
    /// Waits for the result.
    ///
    /// # Errors
    ///
    /// If the system panicked or asked for what the world lacks, or the engine has stopped.
    pub fn wait(self) -> Result<T> {
        self.result.recv_blocking().map_err(|_| self.panic.error())?
    }

    /// Takes the result if it is ready, without blocking. It can be taken only once.
    pub fn try_take(&mut self) -> Option<Result<T>> {
        match self.result.try_recv() {
            Err(TryRecvError::Empty) => None,
            result => Some(result.unwrap_or_else(|_| Err(self.panic.error()))),
        }
    }
}
