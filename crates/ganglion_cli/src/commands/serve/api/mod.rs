//! The APIs. Each is a translation of its JSON to the engine's one kind of request, and of the reply back.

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

/// What a reply holds before its first token, and the events that a client is allowed to lag by.
const REPLY_BYTES: usize = 32 << 10;
/// The engine has a prompt's tokens, and so does the reply, in a vector that may have doubled.
const PROMPT_COPIES: usize = 3;

/// vLLM's limit.
const MAX_SALT_BYTES: usize = 1024;

/// A request's body, and whose it is.
pub struct Asked<'a> {
    server: &'a Arc<Server>,
    fields: Fields<'a>,
    client: Arc<str>,
}

/// What a request for replies comes to, whatever its API.
pub struct Ask<W> {
    writer: W,
    settings: Settings,
    prompts: Vec<Request>,
}

/// A path that gives replies.
pub trait Endpoint: Writer + Sized {
    /// What a count of its tokens is called, if anything.
    const COUNT_OBJECT: Option<&str> = None;

    fn read(asked: &Asked) -> Result<Ask<Self>>;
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
        // A client asks so as to find out that there are too many.
        asked.server.engine.check(&E::read(asked)?.prompts[0]).or_else(|error| match error.kind() {
            ErrorKind::PromptTooLong { tokens, .. } => Ok(tokens),
            _ => Err(error.into()),
        })
    });
    let mut answer = json!({ "input_tokens": count.await? });
    E::COUNT_OBJECT.into_iter().for_each(|object| answer["object"] = json!(object));
    Ok(json_response(answer.to_string()))
}

/// Receives a body within the limits, and has it `read` on the thread that takes one at a time.
async fn read_request<T: Send + 'static>(
    server: &Arc<Server>,
    sender: String,
    body: Body,
    read: fn(&Asked, Lease) -> Result<T>,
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
                    format!("it may have {MAX_SALT_BYTES} bytes"),
                ));
            }
            read(&Asked { server: &server, fields, client: client(&sender, &salt) }, lease)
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

/// Hands the engine all the replies that are `asked` for, or none. Also says whether to stream them.
fn start<E: Endpoint>(asked: &Asked, mut lease: Lease) -> Result<(Answer<E>, bool)> {
    let Asked { server, client, .. } = asked;
    let Ask { writer, settings, prompts } = E::read(asked)?;
    let (count, most) = (prompts.len().saturating_mul(settings.n), server.capacity.limits.queue());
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

/// Tells apart those who must not learn of each other's prompts.
fn client(sender: &str, salt: &str) -> Arc<str> {
    format!("{sender}\n{salt}").into()
}

/// 32 hexadecimal digits that nobody can guess.
fn random_id() -> String {
    let keyed = RandomState::new();
    format!("{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1))
}
