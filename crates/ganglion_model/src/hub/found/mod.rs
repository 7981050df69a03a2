//! Models that other tools have downloaded. Their files are read in place, and never changed.
//!
//! `huggingface_hub`, llama.cpp and LM Studio keep files of the hub's repositories, so a hub id finds
//! those. Ollama has names of its own. Nothing here uses the network.

mod copies;
mod folders;
mod llama_cpp;
mod lm_studio;
mod ollama;
mod snapshots;

use std::{
    collections::HashSet,
    fmt, fs,
    path::{Path, PathBuf},
};

use copies::RepositoryCopy;
pub use folders::ToolFolders;
use serde::de::DeserializeOwned;

use super::{HubName, HubSettings};
use crate::{
    ParseLimit, Result,
    source::{
        allowance::{Allowance, TREE_FACTOR},
        blob::LocalFile,
        json,
    },
};

/// Far more than a manifest or a tool's settings take.
const MAX_JSON_BYTES: u64 = 4 << 20;

/// A program that downloads models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tool {
    /// `huggingface_hub`, or any program that shares its cache, as llama.cpp does by default.
    HuggingFaceHub,
    /// llama.cpp.
    LlamaCpp,
    /// LM Studio.
    LmStudio,
    /// Ollama.
    Ollama,
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::HuggingFaceHub => "huggingface_hub",
            Self::LlamaCpp => "llama.cpp",
            Self::LmStudio => "LM Studio",
            Self::Ollama => "Ollama",
        })
    }
}

/// A model that another tool has on disk, with all its parts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundModel {
    /// The name to pass to [`Source::open`](crate::Source::open): a Hub id or `ollama:NAME`, or a path if no
    /// such name resolves to these files.
    pub model: String,
    /// The tool that downloaded it.
    pub tool: Tool,
    /// The files of its weights, in order. There is at least one.
    pub files: Vec<PathBuf>,
    /// The tool's settings for this model that Ganglion ignores, such as `"system prompt"`.
    pub unused: Vec<&'static str>,
}

impl FoundModel {
    /// Lists every model that the tools have, sorted by tool and then by name. Unreadable folders are skipped.
    pub fn all(hub: &HubSettings) -> Vec<Self> {
        let mut all = copies::list(&copies_of(hub, &|_| true));
        // A file that did not change between two commits is linked from both snapshots.
        let mut seen = HashSet::new();
        all.retain(|found| seen.insert(fs::canonicalize(&found.files[0]).ok()));
        all.extend(hub.cache.iter().flat_map(|cache| snapshots::safetensors(cache)));
        all.extend(ollama::list(&hub.tools.ollama));
        all.sort_by(|a, b| (a.tool as u8, &a.model).cmp(&(b.tool as u8, &b.model)));
        all
    }

    /// The size of its files.
    pub fn bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }

    pub(crate) fn notices(&self) -> Vec<String> {
        let Self { model, tool, files, unused } = self;
        let place = format!("{model} is {tool}'s file {}", files[0].display());
        let left_out = format!(
            "{model} runs with its GGUF file's chat template and sampling settings. \
             These parts of its Modelfile are not applied: {}",
            unused.join(", ")
        );
        [place].into_iter().chain((!unused.is_empty()).then_some(left_out)).collect()
    }

    /// The GGUF file that a hub id means, under the name that can mean no other.
    pub(crate) fn on_hub(name: &HubName, hub: &HubSettings) -> Option<Self> {
        copies::find(&copies_of(hub, &|id| id.eq_ignore_ascii_case(name.id())), name)
    }

    /// `None` unless `name` is `ollama:NAME`.
    pub(crate) fn in_ollama(name: &str, hub: &HubSettings) -> Option<Result<Self>> {
        Some(ollama::find(&hub.tools.ollama, name.strip_prefix(ollama::PREFIX)?))
    }
}

impl Tool {
    /// The tool that owns the model, manifest or settings file at `path`, following any links.
    pub fn owning(path: &Path, hub: &HubSettings) -> Option<Self> {
        let target = fs::canonicalize(path).ok()?;
        let link = fs::canonicalize(path.with_file_name(".")).ok()?.join(path.file_name()?);
        [link, target].iter().find_map(|path| {
            let in_hub_cache = hub_caches(hub).find(|(_, cache)| snapshots::owns(cache, path));
            let in_llama_cpp = || hub.tools.llama_cpp.iter().any(|it| llama_cpp::owns(it, path));
            let in_ollama = || hub.tools.ollama.iter().any(|it| ollama::owns(it, path));
            (in_hub_cache.map(|(tool, _)| tool))
                .or_else(|| in_llama_cpp().then_some(Self::LlamaCpp))
                .or_else(|| hub.tools.lm_studio.owns(path).then_some(Self::LmStudio))
                .or_else(|| in_ollama().then_some(Self::Ollama))
        })
    }
}

/// The folders that may be laid out as `huggingface_hub`'s cache is.
fn hub_caches(hub: &HubSettings) -> impl Iterator<Item = (Tool, &Path)> {
    let shared = hub.cache.as_deref().map(|cache| (Tool::HuggingFaceHub, cache));
    shared.into_iter().chain(hub.tools.llama_cpp.as_deref().map(|cache| (Tool::LlamaCpp, cache)))
}

/// What the tools have of the repositories whose ids are wanted, in order of preference.
fn copies_of(hub: &HubSettings, is_wanted: &dyn Fn(&str) -> bool) -> Vec<RepositoryCopy> {
    let in_snapshots =
        hub_caches(hub).flat_map(|(tool, cache)| snapshots::copies(tool, cache, is_wanted));
    let flat = hub.tools.llama_cpp.iter().flat_map(|cache| llama_cpp::copies(cache, is_wanted));
    in_snapshots.chain(flat).chain(hub.tools.lm_studio.copies(is_wanted)).collect()
}

/// The names in a folder, sorted. They are shown to the user, so names with control characters are left out.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.retain(|name| !name.contains(char::is_control));
    names.sort();
    names
}

/// The names that lead from `folder` down to `path`, which is canonical. Empty if it is elsewhere.
fn names_below(folder: &Path, path: &Path) -> Vec<String> {
    let below = fs::canonicalize(folder).ok().and_then(|folder| path.strip_prefix(folder).ok());
    below.into_iter().flatten().map(|name| name.to_string_lossy().into_owned()).collect()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let allowance = Allowance::new(ParseLimit::NONE);
    json::read(&LocalFile::open(path)?, MAX_JSON_BYTES, TREE_FACTOR, &allowance)
}
