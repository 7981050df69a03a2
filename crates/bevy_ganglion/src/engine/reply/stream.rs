//! A reply for async code, on any executor.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::{FusedStream, Stream};

use crate::{Cancel, Completion, Piece, Reply, Result};

/// A [`Reply`] as a [`Stream`] of its [`Piece`]s, from [`Reply::into_stream`].
///
/// Polling never blocks: the engine's thread wakes the task. Dropping it cancels the reply.
#[derive(Debug)]
#[must_use = "dropping a reply cancels it"]
pub struct ReplyStream(pub(super) Reply);

impl ReplyStream {
    /// As [`Reply::canceller`].
    pub fn canceller(&self) -> Cancel {
        self.0.canceller()
    }

    /// As [`Reply::finish`].
    ///
    /// # Errors
    ///
    /// If the reply failed, even if the stream has already yielded the error.
    pub async fn finish(mut self) -> Result<Completion> {
        while poll_fn(|context| Pin::new(&mut self).poll_next(context)).await.is_some() {}
        self.0.finish()
    }
}

impl Stream for ReplyStream {
    type Item = Result<Piece>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.advance(|updates| updates.poll(context))
    }
}

impl FusedStream for ReplyStream {
    fn is_terminated(&self) -> bool {
        self.0.end.is_some()
    }
}
