//! The results of several requests that each give one vector.

use std::{
    collections::VecDeque,
    mem,
    task::{Poll, ready},
};

use ganglion_runtime::Update;

use super::Updates;
use crate::{Error, ErrorKind, Result};

/// Vectors on their way, in the order of their requests. Dropping this cancels the rest.
#[derive(Debug)]
pub(crate) struct Vectors {
    awaited: VecDeque<Updates>,
    received: Vec<Vec<f32>>,
}

impl Vectors {
    pub fn new(awaited: VecDeque<Updates>) -> Self {
        Self { awaited, received: Vec::new() }
    }

    /// Vectors that took no request.
    pub fn known(received: Vec<Vec<f32>>) -> Self {
        Self { awaited: VecDeque::new(), received }
    }

    pub fn wait(mut self) -> Result<Vec<Vec<f32>>> {
        while let Some(updates) = self.awaited.front() {
            self.receive(updates.wait()?)?;
        }
        Ok(self.received)
    }

    /// All of them, once they have come.
    pub fn try_finish(&mut self) -> Poll<Result<Vec<Vec<f32>>>> {
        self.advance(|updates| updates.try_next())
    }

    /// The same, from updates that are got by `next`.
    pub fn advance(
        &mut self,
        mut next: impl FnMut(&mut Updates) -> Poll<Result<Update>>,
    ) -> Poll<Result<Vec<Vec<f32>>>> {
        while let Some(updates) = self.awaited.front_mut() {
            let update = ready!(next(updates))?;
            self.receive(update)?;
        }
        Poll::Ready(Ok(mem::take(&mut self.received)))
    }

    fn receive(&mut self, update: Update) -> Result<()> {
        let Update::Vector(vector) = update else {
            return Err(Error::new(
                ErrorKind::Cancelled,
                "the engine was dropped before it answered",
            ));
        };
        self.received.push(vector);
        self.awaited.pop_front();
        Ok(())
    }
}
