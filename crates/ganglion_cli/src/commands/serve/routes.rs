//! The paths that are served.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Path, State},
    http::{Method, StatusCode, Uri, header},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

use super::{
    Server,
    api::{Chat, Text, complete},
    error::{ApiError, Result},
    net::{Guard, check_key, check_sender},
};

pub fn router(server: Arc<Server>, guard: Guard) -> Router {
    let guard = Arc::new(guard);
    Router::new()
        .route("/v1/chat/completions", post(complete::<Chat>))
        .route("/v1/completions", post(complete::<Text>))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(get_model))
        .route_layer(middleware::from_fn_with_state(Arc::clone(&guard), check_key))
        .route("/health", get(health))
        .fallback(no_such_path)
        .method_not_allowed_fallback(no_such_method)
        .layer(middleware::from_fn_with_state(guard, check_sender))
        .with_state(server)
}

pub fn json_response(json: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.into()).into_response()
}

async fn health(State(server): State<Arc<Server>>) -> Result<Response> {
    if let Some(cause) = server.fate.get() {
        return Err(ApiError::stopped(cause));
    }
    Ok(json_response(json!({ "status": "ok", "queued": server.capacity.queued() }).to_string()))
}

async fn list_models(State(server): State<Arc<Server>>) -> Response {
    json_response(json!({ "object": "list", "data": [describe(&server)] }).to_string())
}

async fn get_model(
    State(server): State<Arc<Server>>,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Result<Response> {
    if !name.is_ok_and(|name| *name == server.name) {
        let message = format!("there is no such model: this server has only `{}`", server.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).code("model_not_found"));
    }
    Ok(json_response(describe(&server).to_string()))
}

fn describe(Server { name, started, engine, .. }: &Server) -> Value {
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
        "there is nothing at {}: this server has /v1/chat/completions, /v1/completions, \
         /v1/models and /health, so a client's base URL ends in /v1",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message).code("unknown_url")
}

async fn no_such_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
