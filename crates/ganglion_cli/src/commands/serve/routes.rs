//! The paths that are served.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, Method, StatusCode, Uri, header},
    middleware,
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

use super::{
    Server,
    api::{
        Chat, Choices, Messages, Responses, Text, complete, count_tokens, delete_response, embed,
        get_response,
    },
    error::{ANTHROPIC_VERSION, ApiError, Result, reshape},
    net::{Guard, check_key, check_sender},
};
use crate::process;

/// The chat page's content security policy: it can only run its own script and call this server.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                           connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
                           frame-ancestors 'none'";

pub fn router(server: Arc<Server>, guard: Guard) -> Router {
    let guard = Arc::new(guard);
    Router::new()
        .route("/v1/chat/completions", post(complete::<Choices<Chat>>))
        .route("/v1/completions", post(complete::<Choices<Text>>))
        .route("/v1/responses", post(complete::<Responses>))
        .route("/v1/responses/input_tokens", post(count_tokens::<Responses>))
        .route("/v1/responses/{id}", get(get_response).delete(delete_response))
        .route("/v1/messages", post(complete::<Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens::<Messages>))
        .route("/v1/embeddings", post(embed))
        .route("/v1/stats", get(stats))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(get_model))
        .route_layer(middleware::from_fn_with_state(Arc::clone(&guard), check_key))
        .route("/health", get(health))
        .route("/", get(page))
        .fallback(no_such_path)
        .method_not_allowed_fallback(no_such_method)
        .layer(middleware::from_fn_with_state(guard, check_sender))
        .layer(middleware::from_fn(reshape))
        .with_state(server)
}

pub fn json_response(json: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.into()).into_response()
}

async fn health(State(server): State<Arc<Server>>) -> Result<Response> {
    server.health.check()?;
    Ok(json_response(json!({ "status": "ok", "queued": server.capacity.queued() }).to_string()))
}

async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(include_str!("page.html")))
}

async fn stats(State(server): State<Arc<Server>>) -> Response {
    let Server { engine, name, capacity, .. } = &*server;
    let stats = engine.stats();
    let hit_rate = (stats.lookups > 0).then(|| stats.hits as f64 / stats.lookups as f64);
    let stats = json!({
        "model": name,
        "context": engine.context(),
        "queued": capacity.queued(),
        "memory": { "budget": engine.memory().0, "resident": process::resident() },
        "weights": { "hit_rate": hit_rate, "flash_bytes": stats.flash_bytes.0 },
    });
    json_response(stats.to_string())
}

async fn list_models(State(server): State<Arc<Server>>, headers: HeaderMap) -> Response {
    let (data, name) = ([describe(&server, &headers)], &server.name);
    let list = match headers.contains_key(ANTHROPIC_VERSION) {
        true => json!({ "data": data, "has_more": false, "first_id": name, "last_id": name }),
        false => json!({ "object": "list", "data": data }),
    };
    json_response(list.to_string())
}

async fn get_model(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Result<Response> {
    if !name.is_ok_and(|name| *name == server.name) {
        let message = format!("there is no such model: this server has only `{}`", server.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).code("model_not_found"));
    }
    Ok(json_response(describe(&server, &headers).to_string()))
}

fn describe(Server { name, started, engine, .. }: &Server, headers: &HeaderMap) -> Value {
    if headers.contains_key(ANTHROPIC_VERSION) {
        // Anthropic's API uses the epoch for an unknown release date.
        return json!({
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "max_input_tokens": engine.context(),
        });
    }
    json!({
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "ganglion",
        "max_model_len": engine.context(),
    })
}

async fn no_such_path(uri: Uri) -> ApiError {
    let message = format!(
        "there is no endpoint at {}. For OpenAI clients the base URL ends in /v1, and the endpoints \
         are /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings and /v1/models. \
         For Anthropic clients the base URL has no /v1, and the endpoint is /v1/messages",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message).code("unknown_url")
}

async fn no_such_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
