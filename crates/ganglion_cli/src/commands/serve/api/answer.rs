//! Sending the replies: whole, or as server-sent events.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_channel::Sender;
use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_lite::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::{task::yield_now, time::timeout};

use super::{
    logprobs::Scored,
    replies::{Delta, Replies, Usage},
};
use crate::commands::serve::{
    Server,
    error::{ApiError, Result},
    limits::Lease,
    routes::json_response,
};

/// The longest that a stream is silent, as in a long prefill. Clients and proxies time silence out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// How many keep-alive comments are sent for each keep-alive event.
const COMMENTS_PER_PING: usize = 15;
/// How many events a client may be behind before they need a lease of their own.
const USUAL_LAG: usize = 8;
/// The memory for each byte of a reply in the library's copy, including its tokens.
const KEPT_FACTOR: usize = 6;
/// As [`KEPT_FACTOR`], plus the copies that a response needs if it is not streamed.
const WHOLE_FACTOR: usize = 12;

/// Writes replies in one API's format.
pub trait Writer: Send + 'static {
    /// Whether it keeps the whole of a reply that is streamed.
    const KEEPS_ALL: bool = false;

    fn open(&mut self, replies: &Replies, out: &mut Out) -> Result<()>;

    fn add(&mut self, delta: Delta, out: &mut Out) -> Result<()>;

    /// Writes a stream's last events, or else the whole answer.
    fn close(&mut self, usage: Usage, out: &mut Out) -> Result<()>;

    /// Sends an empty event, for clients that do not count a comment as activity.
    fn keep_alive(&mut self, _: &mut Out) -> Result<()> {
        Ok(())
    }

    /// Ends a stream that cannot go on.
    fn fail(&mut self, error: &ApiError, out: &mut Out) -> Result<()>;
}

/// Where a [`Writer`] writes. It keeps only the events, or only the whole, as the client asked.
pub struct Out {
    pub server: Arc<Server>,
    pub lease: Lease,
    events: Option<Sender<Bytes>>,
    has_failed: bool,
    whole: Vec<u8>,
}

impl Out {
    pub fn is_stream(&self) -> bool {
        self.events.is_some()
    }

    pub fn whole(&mut self, answer: &impl Serialize) -> Result<()> {
        if !self.is_stream() {
            self.whole = serde_json::to_vec(answer).map_err(ApiError::internal)?;
        }
        Ok(())
    }

    /// Sends an event, which in some APIs has a `name`.
    pub fn event(&self, name: Option<&str>, data: &impl Serialize) -> Result<()> {
        if !self.is_stream() {
            return Ok(());
        }
        let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
        let mut event = format!("{name}data: ").into_bytes();
        serde_json::to_writer(&mut event, data).map_err(ApiError::internal)?;
        event.extend(b"\n\n");
        let mut lease = self.server.capacity.lease();
        if !self.has_failed && self.events.as_ref().is_some_and(|it| it.len() >= USUAL_LAG) {
            let message = "the client fell too far behind in reading this stream";
            lease.take(2 * event.capacity()).map_err(|_| ApiError::busy(message))?;
        }
        self.send(lease.holding(event));
        Ok(())
    }

    pub fn send(&self, event: impl Into<Bytes>) {
        _ = self.events.as_ref().map(|events| events.try_send(event.into()));
    }
}

pub struct Answer<W> {
    writer: W,
    replies: Replies,
    out: Out,
}

impl<W: Writer> Answer<W> {
    pub fn new(server: Arc<Server>, writer: W, replies: Replies, lease: Lease) -> Self {
        let out = Out { server, lease, events: None, has_failed: false, whole: Vec::new() };
        Self { writer, replies, out }
    }

    pub async fn whole(mut self) -> Result<Response> {
        self.write().await?;
        let Out { mut lease, whole, .. } = self.out;
        lease.leave_queue();
        Ok(json_response(lease.holding(whole)))
    }

    /// Streams the response. The engine never waits for a client, so a task takes tokens as they
    /// come and accounts for the unread ones. The task does not yield after the last event, so a
    /// client that has seen that event can rely on its place in the queue being free.
    pub fn into_stream(mut self) -> Response {
        let (events, body) = async_channel::unbounded();
        self.out.events = Some(events.clone());
        tokio::spawn(async move {
            let client_left = async {
                events.closed().await;
                Ok(())
            };
            if let Err(error) = client_left.or(self.write()).await {
                self.out.server.report(&error);
                self.out.has_failed = true;
                _ = self.writer.fail(&error, &mut self.out);
            }
        });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            // Or nginx would hold the events back.
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(body.map(Ok::<Bytes, Infallible>))).into_response()
    }

    async fn write(&mut self) -> Result<()> {
        let Self { writer, replies, out } = self;
        writer.open(replies, out)?;
        let mut silences = 0;
        loop {
            // The connection runs on this thread too, so let it send before its lag is measured.
            yield_now().await;
            let news = timeout(KEEP_ALIVE, out.server.health.unless_closing(replies.next()));
            let Ok(news) = news.await else {
                out.send(": keep-alive\n\n");
                silences += 1;
                if silences % COMMENTS_PER_PING == 0 {
                    writer.keep_alive(out)?;
                }
                continue;
            };
            let Some(delta) = news? else { return writer.close(replies.usage, out) };
            out.lease.grow(match out.is_stream() && !W::KEEPS_ALL {
                true => KEPT_FACTOR * delta.text_bytes(),
                false => {
                    let scores: usize = delta.scored.iter().map(Scored::bytes).sum();
                    WHOLE_FACTOR * delta.text_bytes() + scores
                }
            })?;
            writer.add(delta, out)?;
        }
    }
}
