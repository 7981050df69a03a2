//! How to reach the hub, from the variables that `huggingface_hub` reads.

use std::{env, fmt, fs, path::PathBuf, time::Duration};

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
    /// Whether to use only that cache: `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// How long the hub may be silent before a request is made again: `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub timeout: Duration,
    /// The wait before the first retry. It doubles for each of the others.
    pub retry_delay: Duration,
}

impl HubSettings {
    /// The hub at `endpoint`, with no token and no cache.
    pub fn new(endpoint: impl Into<String>) -> Self {
        Self {
            endpoint: endpoint.into(),
            token: None,
            cache: None,
            offline: false,
            timeout: Duration::from_secs(20),
            retry_delay: Duration::from_millis(500),
        }
    }

    /// The settings in the environment.
    pub fn from_env() -> Self {
        let tidy = |value: String| Some(value.trim().to_owned()).filter(|value| !value.is_empty());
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
            cache: env_path("HF_HUB_CACHE").or_else(|| in_home("hub")),
            offline: var("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: seconds.map_or(defaults.timeout, |s| Duration::from_secs(s.max(1).into())),
            ..defaults
        }
    }
}

/// Leaves the token out.
impl fmt::Debug for HubSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubSettings")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}
