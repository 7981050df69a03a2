//! A model on the Hugging Face hub, read as a folder that is pinned to one commit.
//!
//! Files that `huggingface_hub` has already downloaded are read from its cache, and the rest are
//! streamed. Nothing is stored.

#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod name;
#[cfg(feature = "hub")]
mod remote;
mod saved;
mod settings;
mod tags;
#[cfg(feature = "hub")]
mod tally;
#[cfg(feature = "hub")]
mod verified;

use std::sync::{Arc, OnceLock};

pub(crate) use name::HubName;
use saved::{Saved, Snapshot};
pub use settings::HubSettings;

use crate::{
    Error, Result,
    source::{
        blob::{Blob, Folder},
        safetensors::{INDEX, WEIGHTS},
    },
};

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) struct Repository {
    /// What the user called it.
    pub asked: HubName,
    settings: HubSettings,
    model: OnceLock<HubModel>,
}

/// The files that a name means.
pub(crate) struct HubModel {
    /// With the tag of the GGUF file that was chosen, so that a file has one name.
    name: HubName,
    pub folder: Box<dyn Folder>,
    /// Empty for a model in safetensors.
    gguf_parts: Vec<String>,
}

impl Repository {
    pub fn new(asked: HubName, settings: HubSettings) -> Self {
        Self { asked, settings, model: OnceLock::new() }
    }

    /// What was asked for or, once [`model`](Self::model) has found it, what that means.
    pub fn name(&self) -> &HubName {
        self.model.get().map_or(&self.asked, |model| &model.name)
    }

    /// Its files, at the commit that the first call chose.
    pub fn model(&self) -> Result<&HubModel> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let (folder, files) = self.revision()?;
        let (uploads, tag) = (tags::uploads(&files), self.asked.tag());
        let has_safetensors = folder.contains(WEIGHTS) || folder.contains(INDEX);
        let model = if tag.is_none() && (has_safetensors || uploads.is_empty()) {
            HubModel { name: self.asked.clone(), folder, gguf_parts: Vec::new() }
        } else {
            let upload = tags::choose(folder.name(), uploads, tag)?;
            HubModel { name: self.asked.with(&upload.tag), folder, gguf_parts: upload.parts }
        };
        Ok(self.model.get_or_init(|| model))
    }

    /// A commit's folder, and the paths of its files.
    fn revision(&self) -> Result<(Box<dyn Folder>, Vec<String>)> {
        let saved = Saved::of(&self.asked, &self.settings);
        let whole = saved.as_ref().and_then(|saved| saved.whole(&self.asked));
        let local = |snapshot: Snapshot| {
            let files = snapshot.files();
            (Box::new(snapshot.folder) as _, files)
        };
        #[cfg(feature = "hub")]
        if !self.settings.offline {
            let list = |commit: &str, retries| {
                let revision = remote::Revision::list(self, saved.clone(), commit, retries)?;
                let files = revision.list();
                Ok((Box::new(revision) as _, files))
            };
            // A snapshot may lack small files that matter, such as the chat template, so the hub is
            // asked all the same. It gets one try, since we can do without it.
            return match whole {
                Some(snapshot) => list(&snapshot.commit, 0).or_else(|_| Ok(local(snapshot))),
                None => list("main", client::RETRIES),
            };
        }
        let advice = if cfg!(feature = "hub") {
            "It is neither a path nor a model that has been downloaded, and HF_HUB_OFFLINE is set"
        } else {
            "It is not a path, and this build cannot download: enable the cargo feature `hub`"
        };
        let snapshot = whole.or_else(|| saved.filter(|_| self.asked.tag().is_none())?.main());
        snapshot.map(local).ok_or_else(|| Error::missing(self.asked.as_str(), advice))
    }
}

impl HubModel {
    /// Its GGUF files in order, or none if it is in safetensors.
    pub fn gguf_parts(&self) -> impl Iterator<Item = Result<Arc<dyn Blob>>> {
        self.gguf_parts.iter().map(|file| self.folder.open(file))
    }
}
