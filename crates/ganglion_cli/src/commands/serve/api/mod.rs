//! The two ways to ask for a completion, which differ only in their JSON.

mod answer;
mod chat;
mod fields;
mod format;
mod logprobs;
mod messages;
mod replies;
mod settings;
mod text;
mod unsupported;

use std::{net::IpAddr, sync::Arc};

use axum::{
    body::{Body, HttpBody},
    extract::{Extension, State},
    http::{HeaderMap, StatusCode, header},
    response::Response,
};
use bevy_ganglion::{Bytes, Request, Tokenizer};
use futures_lite::StreamExt;
use serde::Serialize;
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    Server,
    error::{ApiError, Result},
    limits::{Lease, Limits},
};
use crate::output::note;
use answer::Answer;
pub use chat::Chat;
use fields::Fields;
use replies::{Delta, Replies};
use settings::Settings;
pub use text::Text;

/// What a reply holds before its first token, and the events that a client is allowed to lag by.
const REPLY_BYTES: usize = 32 << 10;
/// The engine has a prompt's tokens, and so does the reply, in a vector that may have doubled.
const PROMPT_COPIES: usize = 3;

/// vLLM's limit.
const MAX_SALT_BYTES: usize = 1024;

/// One path's request, and the shape of its choices.
pub trait Endpoint: Sized + Send + Sync + 'static {
    /// How an answer's id begins.
    const ID: &str;
    /// What a whole answer is called, and what a part of a stream is.
    const OBJECTS: [&str; 2];

    /// Reads the prompts, and whatever else is not among the [`Settings`].
    fn read(fields: &Fields, tokenizer: &Tokenizer) -> Result<(Self, Vec<Request>)>;

    /// What a choice has before its first token. A stream begins with it, if there is anything.
    fn opening(&self, prompt: usize) -> Option<Delta>;

    /// A whole choice, or the next part of one that is streamed.
    fn choice<'a>(&self, delta: &'a Delta, is_part: bool, _: &'a Tokenizer) -> impl Serialize;
}

pub async fn complete<E: Endpoint>(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let sender = format!("{address} {:?}", headers.get(header::ORIGIN));
    let outcome = async {
        let (limits, mut lease) = (server.capacity.limits, server.capacity.lease());
        check_size(body.size_hint().lower(), limits)?;
        lease.queue(1)?;
        let body = timeout(limits.timeout(), receive(body, limits, &mut lease)).await;
        let body = body.map_err(|_| {
            let message = "the body did not arrive in time: send it faster, or raise --timeout";
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        let server = Arc::clone(&server);
        let answer = spawn_blocking(move || start::<E>(server, &sender, &body, lease)).await;
        let answer =
            answer.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause))??;
        answer.send().await
    };
    outcome.await.inspect_err(|error| report(&server, error))
}

/// Tells the operator of a failure that is not the client's.
fn report(server: &Server, error: &ApiError) {
    if error.is_final() {
        server.fate.get_or_init(|| error.message.clone());
    }
    if server.verbose || error.status.is_server_error() {
        note(format_args!("{}: {}", error.status, error.message.escape_debug()));
    }
}

async fn receive(body: Body, limits: Limits, lease: &mut Lease) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, format_args!("cannot read the body: {cause}"))
        })?;
        check_size((bytes.len() + chunk.len()) as u64, limits)?;
        lease.take(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn check_size(bytes: u64, limits: Limits) -> Result<()> {
    let most = Bytes::from(limits.body());
    if bytes > most.0 {
        let message = format!("the body is larger than {most}: send less, or raise --max-body");
        return Err(ApiError::too_large(message));
    }
    Ok(())
}

/// Hands the engine all the replies that `body` asks for, or none. The `sender` is its address and
/// its origin.
fn start<E: Endpoint>(
    server: Arc<Server>,
    sender: &str,
    body: &[u8],
    mut lease: Lease,
) -> Result<Answer<E>> {
    let Server { engine, capacity, .. } = &*server;
    let body = ganglion_text::decode_text_file(body).map_err(|cause| {
        ApiError::new(StatusCode::BAD_REQUEST, format_args!("cannot read the body: {cause}"))
    })?;
    let fields = Fields::new(&body, capacity.limits.values())?;
    let settings = Settings::read(&fields)?;
    let client = client(sender, &fields)?;
    let (endpoint, prompts) = E::read(&fields, engine.tokenizer())?;

    let (count, most) = (prompts.len().saturating_mul(settings.n), capacity.limits.queue());
    if count > most {
        let problem = format!("{count} replies are more than the {most} of --max-queue");
        return Err(ApiError::invalid(if settings.n > 1 { "n" } else { "prompt" }, problem));
    }
    // However much one request asks for, others still find a place.
    lease.queue(count.min(most - most / 4))?;
    let mut replies = Vec::with_capacity(count);
    for prompt in prompts {
        for index in 0..settings.n {
            let request = settings.apply(prompt.clone(), index);
            let reply = engine.generate(request.for_client(Arc::clone(&client), replies.len()))?;
            lease.take(REPLY_BYTES + PROMPT_COPIES * size_of_val(reply.prompt_tokens()))?;
            lease.take_for_grammar(reply.grammar_memory().to_usize())?;
            replies.push(reply);
        }
    }
    let replies = Replies::new(Arc::clone(&server), replies, settings.n);
    Ok(Answer::new(server, endpoint, replies, settings, lease))
}

/// Tells apart those who must not learn of each other's prompts.
fn client(sender: &str, fields: &Fields) -> Result<Arc<str>> {
    let salt = fields.get::<String>("cache_salt")?.unwrap_or_default();
    if salt.len() > MAX_SALT_BYTES {
        return Err(ApiError::invalid("cache_salt", format!("it may have {MAX_SALT_BYTES} bytes")));
    }
    Ok(format!("{sender}\n{salt}").into())
}
