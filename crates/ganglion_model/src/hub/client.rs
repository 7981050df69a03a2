//! Requests to the hub: who sees the token, and which failures are worth another try.

use std::{
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use ureq::{
    Agent, Body,
    http::{Response, Uri},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::HubSettings;
use crate::{Error, Result, convert::check_cancel};

/// How often a request is made again without getting any further.
pub(super) const RETRIES: u32 = 5;

/// Has the hash of the file that the hub sends or redirects to.
pub(super) const LINKED_ETAG: &str = "x-linked-etag";

const MAX_REDIRECTS: usize = 8;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);
const CANCEL_POLL: Duration = Duration::from_millis(20);

pub(super) enum Failure {
    /// What happened, which may not happen again.
    Passing(String),
    Lasting(Error),
}

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    settings: Arc<HubSettings>,
}

impl Client {
    pub fn new(settings: &HubSettings) -> Self {
        // These are the system's, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[allow(deprecated, reason = "the provider that replaces it takes minutes to compile")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::from(roots));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ganglion/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.timeout.min(MAX_CONNECT_TIME)))
            .timeout_connect(Some(settings.timeout.min(MAX_CONNECT_TIME)))
            .timeout_per_read(Some(settings.timeout))
            .timeout_per_write(Some(settings.timeout));
        Self { agent: config.build().into(), settings: Arc::new(settings.clone()) }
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
            check_cancel(cancel)?;
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(problem)) if failures == retries => {
                    return Err(failed(name, problem, "Check the connection, and try again"));
                }
                Err(Failure::Passing(_)) => {}
            }
            let (since, delay) =
                (Instant::now(), self.settings.retry_delay.saturating_mul(1 << failures));
            while let Some(left) = delay.checked_sub(since.elapsed()) {
                check_cancel(cancel)?;
                thread::sleep(left.min(CANCEL_POLL));
            }
            failures += 1;
        }
    }

    /// Gets `url`, or a `range` of it, following redirects. Errors call it `name`.
    pub fn get(
        &self,
        name: &str,
        url: &str,
        range: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let refuse = |problem: &str, advice| Failure::Lasting(failed(name, problem, advice));
        let check_endpoint = "Check HF_ENDPOINT";
        let hub = origin(&self.settings.endpoint);
        let (mut url, mut linked) = (url.to_owned(), None);
        for _ in 0..MAX_REDIRECTS {
            let host =
                origin(&url).ok_or_else(|| refuse("its address is not a URL", check_endpoint))?;
            let mut request = self.agent.get(&url).header("Accept-Encoding", "identity");
            if let Some(range) = range {
                request = request.header("Range", range);
            }
            if let Some(token) =
                self.settings.token.as_ref().filter(|_| hub.as_ref() == Some(&host))
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let mut response = request.call().map_err(|cause| classify(name, &cause))?;
            linked = linked.or_else(|| response.headers().get(LINKED_ETAG).cloned());
            if let Some(hash) = &linked {
                response.headers_mut().insert(LINKED_ETAG, hash.clone());
            }
            let status = format!("the hub answered {}", response.status());
            url = match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206 | 416, _) => return Ok(response),
                (301..=308, Some(target)) => follow(&url, &host, target),
                (401 | 403 | 404, _) => {
                    let advice = "Check the name, which is not a path on this machine either. \
                                  For a private or gated model, set HF_TOKEN";
                    return Err(refuse(&status, advice));
                }
                (408 | 429 | 500.., _) => return Err(Failure::Passing(status)),
                _ => return Err(refuse(&status, check_endpoint)),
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
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn failed(name: &str, problem: impl ToString, advice: &str) -> Error {
    Error::Download {
        file: name.to_owned(),
        problem: problem.to_string(),
        advice: advice.to_owned(),
    }
}

fn classify(name: &str, cause: &ureq::Error) -> Failure {
    let is_tls =
        |cause: &std::io::Error| cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    let advice = match cause {
        ureq::Error::Io(cause) if is_tls(cause) => {
            "Check the system's certificates, or set SSL_CERT_FILE"
        }
        ureq::Error::Http(_) | ureq::Error::BadUri(_) => "Check HF_ENDPOINT and HF_TOKEN",
        _ => return Failure::Passing(cause.to_string()),
    };
    Failure::Lasting(failed(name, cause, advice))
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
