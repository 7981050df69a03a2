//! HTTP requests to the Hub: redirects, which hosts get the token, and which failures are retried.

use std::{
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use ureq::{
    Agent, Body,
    http::{HeaderMap, Response, Uri},
};

use super::{HubSettings, proxy::proxy_for, refusal, tls};
use crate::{Error, Result, convert::check_cancel};

/// Has the hash of the file that the hub sends or redirects to.
pub(super) const LINKED_ETAG: &str = "x-linked-etag";

const MAX_REDIRECTS: usize = 8;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);
const CANCEL_POLL: Duration = Duration::from_millis(20);

/// The longest wait that is accepted. The Hub's rate limits reset every five minutes.
const MAX_WAIT: Duration = Duration::from_secs(60 * 60);

/// The maximum length of an error's description, which may include text from the server.
const MAX_PROBLEM_CHARS: usize = 1000;

pub(super) enum Failure {
    /// A transient failure, with its description.
    Transient(String),
    /// A transient failure, with the delay that the server asks for.
    RetryAfter(String, Duration),
    Permanent(Error),
}

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    settings: Arc<HubSettings>,
}

impl Client {
    pub fn new(settings: &Arc<HubSettings>) -> Self {
        let config = Agent::config_builder()
            .tls_config(tls::config())
            .user_agent(concat!("ganglion/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.timeout.min(MAX_CONNECT_TIME)))
            .timeout_connect(Some(settings.timeout.min(MAX_CONNECT_TIME)))
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Self { agent: config.build().into(), settings: settings.clone() }
    }

    pub fn retries(&self) -> u32 {
        self.settings.retries
    }

    pub fn max_range_bytes(&self) -> u64 {
        self.settings.max_range_bytes.max(1)
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.settings.endpoint.trim_end_matches('/'))
    }

    /// Calls `attempt` until it succeeds, fails for good, or has been retried `retries` times.
    pub fn retry<T>(
        &self,
        name: &str,
        retries: u32,
        cancel: Option<&AtomicBool>,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            self.check_cancel(cancel)?;
            let mut delay = self.settings.retry_delay.saturating_mul(1 << failures);
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Permanent(error)) => return Err(error),
                Err(Failure::Transient(problem)) if failures == retries => {
                    return Err(failed(name, problem, "Check the connection, and try again"));
                }
                Err(Failure::Transient(_)) => {}
                Err(Failure::RetryAfter(problem, wait)) => {
                    let seconds = wait.as_secs();
                    if failures == retries || wait > MAX_WAIT {
                        return Err(failed(name, problem, &format!("Try again in {seconds} s")));
                    }
                    if let Some(report) = &self.settings.on_wait {
                        let problem = plain_text(&problem);
                        report(&format!("{name}: {problem}. Waiting {seconds} s, as it asks"));
                    }
                    // Added to the usual delay, since the server has rounded its figure.
                    delay = delay.saturating_add(wait);
                }
            }
            let since = Instant::now();
            while let Some(left) = delay.checked_sub(since.elapsed()) {
                self.check_cancel(cancel)?;
                thread::sleep(left.min(CANCEL_POLL));
            }
            failures += 1;
        }
    }

    fn check_cancel(&self, cancel: Option<&AtomicBool>) -> Result<()> {
        check_cancel(cancel).and(check_cancel(self.settings.cancel.as_deref()))
    }

    /// Gets `url`, or a `range` of it, following redirects. Errors call it `name`.
    pub fn get(
        &self,
        name: &str,
        url: &str,
        range: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let refuse = |problem: &str, advice| Failure::Permanent(failed(name, problem, advice));
        let check_endpoint = "Check HF_ENDPOINT";
        let hub = origin(&self.settings.endpoint);
        let (mut url, mut linked) = (url.to_owned(), None);
        for _ in 0..MAX_REDIRECTS {
            let host =
                origin(&url).ok_or_else(|| refuse("its address is not a URL", check_endpoint))?;
            let mut response = self.send(name, &url, range, hub.as_ref() == Some(&host))?;
            linked = linked.or_else(|| response.headers().get(LINKED_ETAG).cloned());
            if let Some(hash) = &linked {
                response.headers_mut().insert(LINKED_ETAG, hash.clone());
            }
            url = match (response.status().as_u16(), header(response.headers(), "location")) {
                (200 | 206 | 416, _) => return Ok(response),
                (301..=308, Some(target)) => follow(&url, &host, target),
                _ => return Err(refusal::interpret(name, response)),
            };
            if host.starts_with("https:") && !url.starts_with("https:") {
                return Err(refuse(
                    "it redirects from HTTPS to an insecure address",
                    check_endpoint,
                ));
            }
        }
        Err(refuse("it redirects too often", check_endpoint))
    }

    /// Makes one request, through the proxy for its own address.
    fn send(
        &self,
        name: &str,
        url: &str,
        range: Option<&str>,
        is_to_hub: bool,
    ) -> Result<Response<Body>, Failure> {
        let (variable, proxy) = match proxy_for(&self.settings, url) {
            Some((variable, None)) => {
                let advice = "Write it as http://HOST:PORT or socks5h://HOST:PORT, or unset it";
                let problem = format!("{variable} is not the address of a proxy");
                return Err(Failure::Permanent(failed(name, problem, advice)));
            }
            Some((variable, proxy)) => (Some(variable), proxy),
            None => (None, None),
        };
        let request = self.agent.get(url).config().proxy(proxy).build();
        let mut request = request.header("Accept-Encoding", "identity");
        if let Some(range) = range {
            request = request.header("Range", range);
        }
        if let Some(token) = self.settings.token.as_ref().filter(|_| is_to_hub) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|cause| match (classify(name, &cause), variable) {
            (Failure::Transient(problem), Some(variable)) => {
                Failure::Transient(format!("{problem}, through the proxy in {variable}"))
            }
            (failure, _) => failure,
        })
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn failed(name: &str, problem: impl ToString, advice: &str) -> Error {
    Error::Download {
        file: name.to_owned(),
        problem: plain_text(&problem.to_string()),
        advice: advice.to_owned(),
    }
}

/// `text` as one line, without control characters that a terminal would interpret.
fn plain_text(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_PROBLEM_CHARS).collect()
}

fn classify(name: &str, cause: &ureq::Error) -> Failure {
    let is_tls =
        |cause: &std::io::Error| cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    let advice = match cause {
        ureq::Error::Io(cause) if is_tls(cause) => {
            "Check the system's certificates, or set SSL_CERT_FILE"
        }
        ureq::Error::Http(_) | ureq::Error::BadUri(_) => "Check HF_ENDPOINT and HF_TOKEN",
        _ => return Failure::Transient(cause.to_string()),
    };
    Failure::Permanent(failed(name, cause, advice))
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?).to_ascii_lowercase())
}

/// Where a redirect from `url`, whose origin is `host`, leads.
fn follow(url: &str, host: &str, target: &str) -> String {
    if origin(target).is_some() {
        target.to_owned()
    } else if target.starts_with("//") {
        format!("{}:{target}", host.split(':').next().unwrap_or_default())
    } else if target.starts_with('/') {
        format!("{host}{target}")
    } else {
        let path = url.split('?').next().unwrap_or(url);
        format!("{}/{target}", path.rsplit_once('/').map_or(path, |(folder, _)| folder))
    }
}
