//! The receiving end of one request.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use async_channel::{Receiver, TryRecvError};
use futures_core::Stream;
use ganglion_runtime::Update;

use crate::{Cancel, Error, Result, engine::thread::PanicMessage};

/// A request's updates, of which none is [`Update::Failed`]. Dropping this cancels the request.
#[derive(Debug)]
pub(crate) struct Updates {
    pub receiver: Pin<Box<Receiver<Update>>>,
    pub cancel: Cancel,
    pub panic: PanicMessage,
}

impl Updates {
    pub fn wait(&self) -> Result<Update> {
        self.open(self.receiver.recv_blocking().ok())
    }

    pub fn try_next(&self) -> Poll<Result<Update>> {
        match self.receiver.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            update => Poll::Ready(self.open(update.ok())),
        }
    }

    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Update>> {
        self.receiver.as_mut().poll_next(context).map(|update| self.open(update))
    }

    fn open(&self, update: Option<Update>) -> Result<Update> {
        match update.ok_or_else(|| self.panic.error())? {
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
