//! The HTTP APIs. Each translates its JSON into the engine's request type, and the replies back
//! into JSON.

mod answer;
mod anthropic;
mod blocks;
mod chat;
mod choices;
mod embeddings;
mod fields;
mod format;
mod history;
mod logprobs;
mod replies;
mod responses;
mod settings;
mod text;
mod tools;
mod turns;
mod unsupported;

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::Arc,
};

use axum::{
    body::{Body, HttpBody},
    extract::{Extension, State},
    http::{HeaderMap, StatusCode, header},
    response::Response,
};
use bevy_ganglion::{ErrorKind, Request};
use futures_lite::StreamExt;
use serde_json::json;
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    Server,
    error::{ApiError, Result},
    limits::{Lease, Limits},
    routes::json_response,
};
use answer::{Answer, Writer};
pub use anthropic::Messages;
pub use chat::Chat;
pub use choices::Choices;
pub use embeddings::embed;
use fields::Fields;
use replies::Replies;
pub use responses::{Responses, Store, delete_response, get_response};
use settings::Settings;
pub use text::Text;

/// The memory that a reply holds before its first token, including the few events that a client may
/// leave unread.
const REPLY_BYTES: usize = 32 << 10;
/// Copies of a prompt's tokens: one in the engine, and one in the reply, whose vector may have
/// twice the capacity.
const PROMPT_COPIES: usize = 3;

/// vLLM's limit.
const MAX_SALT_BYTES: usize = 1024;

/// A request's body, and the client that sent it.
pub struct RequestContext<'a> {
    server: &'a Arc<Server>,
    fields: Fields<'a>,
    client: Arc<str>,
}

/// A parsed generation request, independent of its API.
pub struct ParsedRequest<W> {
    writer: W,
    settings: Settings,
    prompts: Vec<Request>,
}

/// An endpoint that generates replies.
pub trait Endpoint: Writer + Sized {
    /// The `object` field of this API's token count response, if it has one.
    const COUNT_OBJECT: Option<&str> = None;

    fn read(asked: &RequestContext) -> Result<ParsedRequest<Self>>;
}

pub async fn complete<E: Endpoint>(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    match read_request(&server, sender(address, &headers), body, start::<E>).await? {
        (answer, true) => Ok(answer.into_stream()),
        (answer, false) => answer.whole().await.inspect_err(|error| server.report(error)),
    }
}

/// Answers with the length of a request's prompt.
pub async fn count_tokens<E: Endpoint>(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let count = read_request(&server, sender(address, &headers), body, |asked, _| {
        // A prompt that is too long is not an error here: finding that out is why clients count
        // tokens.
        asked.server.engine.check(&E::read(asked)?.prompts[0]).or_else(|error| match error.kind() {
            ErrorKind::PromptTooLong { tokens, .. } => Ok(tokens),
            _ => Err(error.into()),
        })
    });
    let mut answer = json!({ "input_tokens": count.await? });
    E::COUNT_OBJECT.into_iter().for_each(|object| answer["object"] = json!(object));
    Ok(json_response(answer.to_string()))
}

/// Receives a body within the limits, and calls `read` on the thread that parses one request at a
/// time.
async fn read_request<T: Send + 'static>(
    server: &Arc<Server>,
    sender: String,
    body: Body,
    read: fn(&RequestContext, Lease) -> Result<T>,
) -> Result<T> {
    let outcome = async {
        let (limits, mut lease) = (server.capacity.limits, server.capacity.lease());
        limits.check_body(body.size_hint().lower())?;
        lease.queue(1)?;
        let body = timeout(limits.timeout(), receive(body, limits, &mut lease)).await;
        let body = body.map_err(|_| {
            let message = "the body did not arrive in time: send it faster, or raise --timeout";
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        let server = Arc::clone(server);
        let outcome = spawn_blocking(move || {
            let body = ganglion_text::decode_text_file(&body).map_err(unreadable)?;
            let fields = Fields::new(&body, limits.values())?;
            let salt = fields.get::<String>("cache_salt")?.unwrap_or_default();
            if salt.len() > MAX_SALT_BYTES {
                return Err(ApiError::invalid(
                    "cache_salt",
                    format!("it may have at most {MAX_SALT_BYTES} bytes"),
                ));
            }
            read(&RequestContext { server: &server, fields, client: client(&sender, &salt) }, lease)
        });
        outcome.await.map_err(ApiError::internal)?
    };
    server.health.unless_closing(outcome).await.inspect_err(|error| server.report(error))
}

async fn receive(body: Body, limits: Limits, lease: &mut Lease) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(unreadable)?;
        limits.check_body((bytes.len() + chunk.len()) as u64)?;
        lease.take(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn unreadable(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format_args!("cannot read the body: {cause}"))
}

/// Submits all the requested replies to the engine, or none of them. Also returns whether to stream
/// them.
fn start<E: Endpoint>(asked: &RequestContext, mut lease: Lease) -> Result<(Answer<E>, bool)> {
    let RequestContext { server, client, .. } = asked;
    let ParsedRequest { writer, settings, prompts } = E::read(asked)?;
    let (count, most) = (prompts.len().saturating_mul(settings.n), server.capacity.limits.queue());
    if count > most {
        let problem = format!("{count} replies were requested, but --max-queue is {most}");
        return Err(ApiError::invalid(if settings.n > 1 { "n" } else { "prompt" }, problem));
    }
    // One request takes at most three quarters of the queue, so that others still find a place.
    lease.queue(count.min(most - most / 4))?;
    let mut replies = Vec::with_capacity(count);
    for prompt in prompts {
        for index in 0..settings.n {
            let request = settings.apply(prompt.clone(), index);
            let reply =
                server.engine.generate(request.for_client(Arc::clone(client), replies.len()))?;
            lease.take(REPLY_BYTES + PROMPT_COPIES * size_of_val(reply.prompt_tokens()))?;
            lease.take_for_grammar(reply.grammar_memory().to_usize())?;
            replies.push(reply);
        }
    }
    let replies = Replies::new(Arc::clone(server), replies, settings.n, settings.stops);
    Ok((Answer::new(Arc::clone(server), writer, replies, lease), settings.stream))
}

fn sender(address: IpAddr, headers: &HeaderMap) -> String {
    format!("{address} {:?}", headers.get(header::ORIGIN))
}

/// The key that isolates clients from each other's cached prompts and stored responses.
fn client(sender: &str, salt: &str) -> Arc<str> {
    format!("{sender}\n{salt}").into()
}

/// 32 hexadecimal digits that nobody can guess.
fn random_id() -> String {
    let keyed = RandomState::new();
    format!("{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1))
}
