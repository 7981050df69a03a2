//! A request's failure, in the shape that OpenAI's clients expect.

use std::fmt::Display;

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use bevy_ganglion::ErrorKind;
use serde_json::{Value, json};

use super::routes::json_response;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field that is at fault.
    param: Option<String>,
    /// A name for programs to act on.
    code: Option<&'static str>,
}

impl ApiError {
    /// The code of an error after which no request will succeed.
    const STOPPED: &str = "engine_stopped";

    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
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
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message).code(Self::STOPPED)
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn is_final(&self) -> bool {
        self.code == Some(Self::STOPPED)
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
        match error.kind() {
            ErrorKind::PromptTooLong { .. } => {
                Self::new(StatusCode::BAD_REQUEST, error).code("context_length_exceeded")
            }
            ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            ErrorKind::Stopped => Self::stopped(error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.to_json().to_string())).into_response();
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
