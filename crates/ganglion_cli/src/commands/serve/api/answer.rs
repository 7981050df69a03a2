//! Sending the replies: whole, or as server-sent events.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use async_channel::Sender;
use axum::{
    body::{Body, Bytes},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_lite::{FutureExt, StreamExt};
use serde::Serialize;
use serde_json::Value;
use tokio::{task::yield_now, time::timeout};

use super::{
    Endpoint,
    logprobs::Scored,
    replies::{Delta, Replies},
    report,
    settings::Settings,
};
use crate::commands::serve::{
    Server,
    error::{ApiError, Result},
    limits::Lease,
    now,
    routes::json_response,
};

/// The longest that a stream is silent, as in a long prefill. Clients and proxies time silence out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// How many events a client may be behind before they need a lease of their own.
const USUAL_LAG: usize = 8;
/// What a byte of a reply takes in the library's copy, with its share of the tokens.
const KEPT_FACTOR: usize = 6;
/// The same, with the copies that a whole answer needs.
const WHOLE_FACTOR: usize = 12;

pub struct Answer<E> {
    server: Arc<Server>,
    endpoint: E,
    replies: Replies,
    stream: bool,
    include_usage: bool,
    lease: Lease,
    id: String,
    created: u64,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<E: Endpoint> Answer<E> {
    pub fn new(
        server: Arc<Server>,
        endpoint: E,
        replies: Replies,
        Settings { stream, include_usage, .. }: Settings,
        lease: Lease,
    ) -> Self {
        let id = format!("{}-{:016x}", E::ID, RandomState::new().hash_one(()));
        Self { server, endpoint, replies, stream, include_usage, lease, id, created: now() }
    }

    pub async fn send(self) -> Result<Response> {
        if self.stream { Ok(self.into_stream()) } else { self.whole().await }
    }

    async fn whole(mut self) -> Result<Response> {
        let mut choices = Vec::new();
        for (index, prompt) in self.replies.choices() {
            let opening = self.endpoint.opening(prompt).unwrap_or_default();
            self.lease.take(2 * opening.text_bytes())?;
            choices.push(Delta { index, ..opening });
        }
        while let Some(delta) = self.replies.next().await? {
            let scores: usize = delta.scored.iter().map(Scored::bytes).sum();
            self.lease.grow(WHOLE_FACTOR * delta.text_bytes() + scores)?;
            choices[delta.index].append(delta);
        }
        let json = self.write(Vec::new(), &choices, Some(self.replies.usage()))?;
        self.lease.leave_queue();
        Ok(json_response(self.lease.holding(json)))
    }

    /// The engine waits for no client, so a task takes its tokens as they come, and accounts for
    /// those that have not been read.
    fn into_stream(mut self) -> Response {
        let (events, body) = async_channel::unbounded();
        tokio::spawn(async move {
            let client_left = async {
                events.closed().await;
                Ok(())
            };
            let outcome = client_left.or(self.pump(&events)).await;
            let last = outcome.map_or_else(
                |error| {
                    report(&self.server, &error);
                    error.to_json().to_string()
                },
                |()| "[DONE]".to_owned(),
            );
            // A client that has seen the end can count on its place being free.
            drop(self);
            _ = events.try_send(format!("data: {last}\n\n").into());
        });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            // Or nginx would hold the events back.
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(body.map(Ok::<Bytes, Infallible>))).into_response()
    }

    async fn pump(&mut self, events: &Sender<Bytes>) -> Result<()> {
        let usage = self.include_usage.then_some(Value::Null);
        for (index, prompt) in self.replies.choices() {
            if let Some(opening) = self.endpoint.opening(prompt) {
                self.emit(events, &[Delta { index, ..opening }], usage.clone()).await?;
            }
        }
        loop {
            match timeout(KEEP_ALIVE, self.replies.next()).await {
                Ok(news) => {
                    let Some(delta) = news? else { break };
                    self.lease.grow(KEPT_FACTOR * delta.text_bytes())?;
                    self.emit(events, &[delta], usage.clone()).await?;
                }
                Err(_) => _ = events.try_send(Bytes::from_static(b": keep-alive\n\n")),
            }
        }
        if self.include_usage {
            self.emit(events, &[], Some(self.replies.usage())).await?;
        }
        Ok(())
    }

    async fn emit(
        &self,
        events: &Sender<Bytes>,
        deltas: &[Delta],
        usage: Option<Value>,
    ) -> Result<()> {
        let mut event = self.write(b"data: ".to_vec(), deltas, usage)?;
        event.extend(b"\n\n");
        let mut lease = self.server.capacity.lease();
        if events.len() >= USUAL_LAG {
            let message = "the client fell too far behind in reading this stream";
            lease.take(2 * event.capacity()).map_err(|_| ApiError::busy(message))?;
        }
        _ = events.try_send(lease.holding(event));
        // The connection is on this thread too, and must not seem to lag for want of a turn.
        yield_now().await;
        Ok(())
    }

    fn write(&self, mut out: Vec<u8>, deltas: &[Delta], usage: Option<Value>) -> Result<Vec<u8>> {
        let tokenizer = self.server.engine.tokenizer();
        let choices = deltas.iter().map(|it| self.endpoint.choice(it, self.stream, tokenizer));
        let envelope = Envelope {
            id: &self.id,
            object: E::OBJECTS[usize::from(self.stream)],
            created: self.created,
            model: &self.server.name,
            choices: choices.collect(),
            usage,
        };
        serde_json::to_writer(&mut out, &envelope)
            .map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause))?;
        Ok(out)
    }
}
