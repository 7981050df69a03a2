//! A request's failure, in the shapes that OpenAI's and Anthropic's clients expect.

use std::fmt::Display;

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bevy_ganglion::ErrorKind;
use serde_json::{Value, json};

use super::routes::json_response;

/// The header that Anthropic's clients always send.
pub const ANTHROPIC_VERSION: &str = "anthropic-version";

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field that is at fault.
    param: Option<String>,
    /// The machine-readable error code.
    code: Option<&'static str>,
    /// The kind of the engine's error, if this came from the engine.
    pub kind: Option<ErrorKind>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, kind: None }
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    /// A field of the request cannot be used.
    pub fn invalid(param: impl Display, problem: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format_args!("`{param}`: {problem}"));
        Self { param: Some(param.to_string()), ..error }
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("request_too_large")
    }

    pub fn stopped(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message).code("engine_stopped")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn unavailable(self) -> Self {
        Self { status: StatusCode::SERVICE_UNAVAILABLE, ..self }
    }

    pub fn to_anthropic_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let message = match self.kind {
            // Anthropic's clients know this error by these words.
            Some(ErrorKind::PromptTooLong { tokens, context, .. }) => {
                format!("prompt is too long: {tokens} tokens > {} maximum", context - 1)
            }
            _ => self.message.clone(),
        };
        json!({ "type": "error", "error": { "type": kind, "message": message }, "request_id": null })
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl From<bevy_ganglion::Error> for ApiError {
    fn from(error: bevy_ganglion::Error) -> Self {
        let kind = error.kind();
        let this = match kind {
            ErrorKind::PromptTooLong { .. } => {
                Self::new(StatusCode::BAD_REQUEST, error).code("context_length_exceeded")
            }
            ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            ErrorKind::Stopped => Self::stopped(error),
            _ => Self::internal(error),
        };
        Self { kind: Some(kind), ..this }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.to_json().to_string())).into_response();
        response.extensions_mut().insert(self.clone());
        // A body that has not been read ends the connection, which a client would otherwise reuse.
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// Gives an error Anthropic's shape, wherever it arose, if the request was in that API.
pub async fn reshape(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key(ANTHROPIC_VERSION);
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_anthropic) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = Body::from(error.to_anthropic_json().to_string());
    }
    response
}
