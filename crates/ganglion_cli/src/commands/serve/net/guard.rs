//! Access control: the API key, and checks of the `Origin` and `Host` headers.
//!
//! Any page in the user's browser can send requests to loopback. Such a request has a foreign
//! `Origin` or, after DNS rebinding, a foreign `Host`.

use std::{env, net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;

use super::Access;
use crate::{
    commands::serve::error::{ApiError, Result},
    failure::Failure,
    output::note,
};

const KEY_VARIABLE: &str = "GANGLION_API_KEY";
const ANY: &str = "*";

pub struct Guard {
    key: Option<String>,
    origins: Vec<String>,
    hosts: Vec<String>,
    is_loopback: bool,
}

impl Guard {
    pub fn new(access: &Access) -> Result<Self, Failure> {
        let from_environment = || Some(env::var_os(KEY_VARIABLE)?.to_string_lossy().into_owned());
        let key = access.api_key.clone().or_else(from_environment).map(|key| key.trim().to_owned());
        // An empty key usually comes from an unset variable, so it must not turn authentication
        // off.
        if key.as_ref().is_some_and(|key| key.is_empty() || HeaderValue::from_str(key).is_err()) {
            return Err(Failure::Usage(format!(
                "the key in --api-key or {KEY_VARIABLE} is empty, or is not one line of text"
            )));
        }
        let (origins, hosts) = (access.allow_origin.clone(), access.allow_host.clone());
        Ok(Self { key, origins, hosts, is_loopback: access.host.is_loopback() })
    }

    pub fn note_exposure(&self) {
        if !self.is_loopback && self.key.is_none() {
            note("note: anyone who can reach this machine can use the server: consider --api-key");
        }
    }

    fn check_host(&self, host: &str) -> Result<()> {
        let name = self::host(host).ok().filter(|name| name != ANY).unwrap_or_default();
        // DNS rebinding needs a name, so an IP address is safe. Behind NAT it need not be this
        // machine's.
        let is_own = match ip_address(&name) {
            Some(address) => address.is_loopback() || !self.is_loopback,
            None => name == "localhost" || name.ends_with(".localhost"),
        };
        if is_own || allows(&self.hosts, &name) {
            return Ok(());
        }
        let message =
            format!("the host `{host}` is not allowed: add it with the server's --allow-host");
        Err(ApiError::new(StatusCode::FORBIDDEN, message).code("host_not_allowed"))
    }

    fn check_origin(&self, origin: &str, host: &str) -> Result<()> {
        let name = self::origin(origin).unwrap_or_default();
        if allows(&self.origins, &name) || name.strip_prefix("http://") == Some(host) {
            return Ok(());
        }
        let message = format!(
            "the origin `{origin}` is not allowed: add it with the server's --allow-origin option"
        );
        Err(ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed"))
    }
}

fn allows(list: &[String], name: &str) -> bool {
    list.iter().any(|allowed| allowed == ANY || allowed == name)
}

/// Rejects a foreign `Host` or `Origin`, and adds CORS headers for an allowed origin.
pub async fn check_sender(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    let host = text(headers, header::HOST).unwrap_or_default();
    guard.check_host(&host)?;
    let Some(origin) = headers.get(header::ORIGIN).cloned() else {
        return Ok(next.run(request).await);
    };
    guard.check_origin(&text(headers, header::ORIGIN).unwrap_or_default(), &host)?;

    let mut response = match *request.method() {
        Method::OPTIONS => preflight(headers),
        _ => next.run(request).await,
    };
    response.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after")),
        (header::VARY, HeaderValue::from_static("origin")),
    ]);
    Ok(response)
}

fn preflight(asked: &HeaderMap) -> Response {
    let allowed = [
        ("access-control-allow-methods", "GET, POST, DELETE"),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ];
    let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let headers = headers.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, allowed, headers, ()).into_response()
}

/// Rejects a request without the API key, if one is set.
pub async fn check_key(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let header = text(request.headers(), header::AUTHORIZATION).unwrap_or_default();
    let given = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // Anthropic's clients may send both, and only one of them is ours.
    let other = text(request.headers(), HeaderName::from_static("x-api-key")).unwrap_or_default();
    let given = [given.map_or("", |(_, key)| key), &other].map(|key| key.trim().as_bytes());
    let is_given = |key: &String| given.iter().any(|it| key.as_bytes().ct_eq(it).into());
    if !guard.key.as_ref().is_none_or(is_given) {
        let message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"));
    }
    Ok(next.run(request).await)
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into_owned())
}

/// Parses an IPv4 or IPv6 address, with or without a URL's brackets.
pub fn ip_address(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
    bare.unwrap_or(text).parse().ok()
}

/// A host's name as it is compared: in lower case, without a port or a last dot.
pub fn host(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<Authority>().ok().filter(|_| !text.contains('@'));
    let name = authority.as_ref().map_or("", |it| it.host().trim_end_matches('.'));
    if name.is_empty() || name != ANY && name.contains('*') {
        return Err("give a full host name without a scheme, such as desktop.lan, or * for any");
    }
    Ok(name.to_ascii_lowercase())
}

/// An origin as a browser sends it: in lower case, without a last slash or its scheme's usual port.
pub fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.to_ascii_lowercase();
    if text == ANY || text == "null" {
        return Ok(text);
    }
    let parts = text.split_once("://").map(|(scheme, rest)| (scheme, rest.trim_end_matches('/')));
    let (scheme, rest) = parts.filter(|(_, rest)| !rest.contains(['/', '*', ',', ' '])).ok_or(
        "give one origin with its scheme and no path, such as http://localhost:5173, or * for any",
    )?;
    let bare = match scheme {
        "http" => rest.strip_suffix(":80"),
        "https" => rest.strip_suffix(":443"),
        _ => None,
    };
    Ok(format!("{scheme}://{}", bare.unwrap_or(rest)))
}
