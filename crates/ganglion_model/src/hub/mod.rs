//! A model on the Hugging Face hub, read as a folder that is pinned to one commit.
//!
//! Files that `huggingface_hub` has already downloaded are read from its cache, and the rest are
//! streamed. Nothing is stored.

#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod found;
mod name;
#[cfg(feature = "hub")]
mod proxy;
#[cfg(feature = "hub")]
mod refusal;
#[cfg(feature = "hub")]
mod remote;
mod saved;
mod settings;
mod tags;
#[cfg(feature = "hub")]
mod tally;
#[cfg(feature = "hub")]
mod tls;
#[cfg(feature = "hub")]
mod verified;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use found::{FoundModel, Tool, ToolFolders};
pub(crate) use name::HubName;
use saved::{Saved, Snapshot};
pub use settings::HubSettings;

use crate::{
    Error, Quant, Result,
    source::{
        blob::{Blob, Folder},
        safetensors::{INDEX, WEIGHTS},
    },
};

/// The revision of a name that gives none.
const MAIN: &str = "main";

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) struct Repository {
    /// What the user called it.
    pub asked: HubName,
    settings: Arc<HubSettings>,
    model: OnceLock<HubModel>,
}

/// The files that a name means.
pub(crate) struct HubModel {
    /// With the stem of the GGUF file that was chosen, which unlike a tag can mean no other.
    name: HubName,
    pub folder: Box<dyn Folder>,
    /// Empty for a model in safetensors.
    gguf_parts: Vec<String>,
    /// Whether it was chosen from the hub's list of files, and not from the few that are on disk.
    is_listed: bool,
}

impl Repository {
    pub fn new(asked: HubName, settings: HubSettings) -> Self {
        Self { asked, settings: Arc::new(settings), model: OnceLock::new() }
    }

    /// The model `name` on the same Hub, for an optional request: it is tried once, with a short timeout.
    pub fn single_attempt(&self, name: HubName) -> Self {
        let timeout = self.settings.timeout.min(Duration::from_secs(2));
        Self::new(name, HubSettings { retries: 0, timeout, ..(*self.settings).clone() })
    }

    /// The model `name` on the same hub.
    pub fn sibling(&self, name: HubName) -> Self {
        Self { asked: name, settings: self.settings.clone(), model: OnceLock::new() }
    }

    /// What was asked for or, once [`model`](Self::model) has found it, what that means.
    pub fn name(&self) -> &HubName {
        self.model.get().map_or(&self.asked, |model| &model.name)
    }

    /// What a request for `quant` comes to. An id without a tag counts as safetensors until its files
    /// have been listed.
    pub fn quant(&self, quant: Option<Quant>) -> Option<Quant> {
        quant.or(self.name().tag().is_none().then_some(Quant::Q4KM))
    }

    /// What the name means, if the hub itself has said so.
    pub fn listed_name(&self) -> Option<&HubName> {
        self.model.get().filter(|model| model.is_listed).map(|model| &model.name)
    }

    /// Its files, at the commit that the first call chose.
    pub fn model(&self) -> Result<&HubModel> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let model = self.find()?;
        Ok(self.model.get_or_init(|| model))
    }

    /// What the name means among the `files` of `folder`.
    fn choose(
        &self,
        folder: Box<dyn Folder>,
        files: &[String],
        is_listed: bool,
    ) -> Result<HubModel> {
        let (uploads, tag) = (tags::uploads(files), self.asked.tag());
        let has_safetensors = folder.contains(WEIGHTS) || folder.contains(INDEX);
        let (name, gguf_parts) = if tag.is_none() && (has_safetensors || uploads.is_empty()) {
            (self.asked.clone(), Vec::new())
        } else {
            let upload = tags::choose(folder.name(), uploads, tag)?;
            (self.asked.with(&upload.stem), upload.parts)
        };
        Ok(HubModel { name, folder, gguf_parts, is_listed })
    }

    /// The model at the revision that is named. With none, it is at the commit of a snapshot that
    /// has its weights, or else at `main`.
    fn find(&self) -> Result<HubModel> {
        let saved = Saved::of(&self.asked, &self.settings);
        let whole = saved.as_ref().and_then(|saved| saved.whole(&self.asked));
        let local = |snapshot: Snapshot| {
            let files = snapshot.files();
            self.choose(Box::new(snapshot.folder), &files, false)
        };
        #[cfg(feature = "hub")]
        if !self.settings.offline {
            let list = |commit: &str, retries| {
                remote::Revision::list(self, saved.clone(), commit, retries)
            };
            let listed = |revision: remote::Revision| {
                let files = revision.list();
                self.choose(Box::new(revision), &files, true)
            };
            // A snapshot may lack small files that matter, such as the chat template, so the hub is
            // asked all the same. It gets one try, since we can do without it.
            let named = self.asked.revision();
            if let Some(snapshot) = whole {
                let Ok(revision) = list(named.unwrap_or(&snapshot.commit), 0) else {
                    return local(snapshot);
                };
                if let Some(model) = listed(revision).ok().filter(|it| it.is_in(&snapshot)) {
                    return Ok(model);
                }
            }
            return listed(list(named.unwrap_or(MAIN), self.settings.retries)?);
        }
        let advice = if cfg!(feature = "hub") {
            "It is neither a path nor a model that has been downloaded, and HF_HUB_OFFLINE is set"
        } else {
            "It is not a path, and this build cannot download: enable the cargo feature `hub`"
        };
        let untagged = saved.filter(|_| self.asked.tag().is_none());
        let snapshot = whole.or_else(|| untagged?.current(&self.asked));
        local(snapshot.ok_or_else(|| Error::missing(self.asked.as_str(), advice))?)
    }
}

impl HubModel {
    /// Whether its weights are in a snapshot that has all of some model.
    #[cfg(feature = "hub")]
    fn is_in(&self, snapshot: &Snapshot) -> bool {
        let has = |file: &str| snapshot.folder.contains(file);
        match &self.gguf_parts[..] {
            [] => has(WEIGHTS) || has(INDEX),
            parts => parts.iter().all(|file| has(file)),
        }
    }

    /// Its GGUF files in order, or none if it is in safetensors.
    pub fn gguf_parts(&self) -> impl Iterator<Item = Result<Arc<dyn Blob>>> {
        self.gguf_parts.iter().map(|file| self.folder.open(file))
    }
}
