//! How to reach the hub, from the variables that `huggingface_hub` reads.

use std::{
    env, fmt, fs,
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use super::ToolFolders;
use crate::cache::{env_path, xdg_cache};

/// How to reach the Hugging Face hub.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubSettings {
    /// The hub's address: `HF_ENDPOINT`.
    pub endpoint: String,
    /// Sent to the endpoint and to no other host: `HF_TOKEN`, or the file `token` in `HF_HOME`.
    pub token: Option<String>,
    /// Where `huggingface_hub` keeps downloads, which are read and never changed: `HF_HUB_CACHE`,
    /// or `hub` in `HF_HOME`.
    pub cache: Option<PathBuf>,
    /// Where llama.cpp, LM Studio and Ollama keep their downloads, which are also read and never changed.
    pub tools: ToolFolders,
    /// Whether to use only what is on disk: `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// How long to wait for data from the Hub before retrying: `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub timeout: Duration,
    /// The delay before the first retry. It doubles with each further retry.
    pub retry_delay: Duration,
    /// The maximum number of retries without progress.
    pub retries: u32,
    /// The maximum size of one range request. The Hub's storage rejects ranges of tens of gigabytes, but each
    /// request counts against a rate limit.
    pub max_range_bytes: u64,
    /// The proxy for HTTPS addresses: `https_proxy`.
    pub https_proxy: Option<String>,
    /// The proxy for HTTP addresses: `http_proxy`.
    pub http_proxy: Option<String>,
    /// The proxy to use when the URL's scheme has no proxy of its own: `all_proxy`.
    pub all_proxy: Option<String>,
    /// Comma-separated hosts to reach without a proxy: `no_proxy`.
    pub no_proxy: Option<String>,
    /// Set it to end any request's retries and waits with [`Error::Cancelled`](crate::Error).
    pub cancel: Option<Arc<AtomicBool>>,
    /// Called with a notice for the user before each wait that the Hub asks for, on the thread that waits.
    pub on_wait: Option<Arc<dyn Fn(&str) + Send + Sync>>,
}

impl HubSettings {
    /// Settings for the Hub at `endpoint`, with no token, no proxy, and no folders of other tools to search.
    pub fn new(endpoint: impl Into<String>) -> Self {
        Self {
            endpoint: endpoint.into(),
            token: None,
            cache: None,
            tools: ToolFolders::default(),
            offline: false,
            timeout: Duration::from_secs(20),
            retry_delay: Duration::from_millis(500),
            retries: 5,
            max_range_bytes: 256 << 20,
            https_proxy: None,
            http_proxy: None,
            all_proxy: None,
            no_proxy: None,
            cancel: None,
            on_wait: None,
        }
    }

    /// Reads the settings from the environment variables.
    pub fn from_env() -> Self {
        let var = |name| env::var(name).ok().and_then(tidy);
        let home = env_path("HF_HOME").or_else(|| Some(xdg_cache()?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let saved_token = || {
            let path = env_path("HF_TOKEN_PATH").or_else(|| in_home("token"))?;
            fs::read_to_string(path).ok().and_then(tidy)
        };
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        let seconds = var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
        let defaults = Self::new(var("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co"));
        Self {
            token: var("HF_TOKEN").or_else(saved_token),
            cache: (env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE")))
                .or_else(|| in_home("hub")),
            tools: ToolFolders::from_env(),
            offline: var("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: seconds.map_or(defaults.timeout, |s| Duration::from_secs(s.max(1).into())),
            ..defaults.with_proxies(|name| env::var(name).ok())
        }
    }

    /// Takes the proxies from the variables that `var` reads, in lower case or else in upper.
    pub(super) fn with_proxies(self, var: impl Fn(&str) -> Option<String>) -> Self {
        let var = |name: &str| var(name).and_then(tidy);
        let either = |name: &str| var(name).or_else(|| var(&name.to_ascii_uppercase()));
        Self {
            https_proxy: either("https_proxy"),
            http_proxy: either("http_proxy"),
            all_proxy: either("all_proxy"),
            no_proxy: either("no_proxy"),
            ..self
        }
    }
}

/// A value without the space around it, unless that leaves nothing.
fn tidy(value: String) -> Option<String> {
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Leaves out the token, and the proxies, whose addresses may hold passwords.
impl fmt::Debug for HubSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubSettings")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .field("tools", &self.tools)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}
