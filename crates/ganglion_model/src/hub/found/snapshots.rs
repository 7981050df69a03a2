//! The layout of `huggingface_hub`'s cache, which llama.cpp has adopted:
//! `models--OWNER--NAME/snapshots/COMMIT/FILE`.

use std::path::Path;

use serde_json::Value;

use super::{FoundModel, RepositoryCopy, Tool, names_below, names_in, read_json};
use crate::{
    family::{Dialect, Family},
    hub::{
        HubName,
        saved::{PREFIX, Saved},
    },
    source::safetensors::{CONFIG, Shards},
};

pub(super) fn copies(
    tool: Tool,
    cache: &Path,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Vec<RepositoryCopy> {
    let mut copies = Vec::new();
    for (id, saved) in repositories(cache).filter(|(id, _)| is_wanted(id)) {
        for (commit, snapshot) in saved.snapshots() {
            let located = |file: String| (file.clone(), snapshot.folder.path.join(file));
            let paths = snapshot.files().into_iter().map(located).collect();
            copies.push(RepositoryCopy::new(tool, id.clone(), Some(commit), paths));
        }
    }
    copies
}

/// The whole checkpoints of supported architectures. The cache holds models of every other kind too.
pub(super) fn safetensors(cache: &Path) -> Vec<FoundModel> {
    let found = |(model, saved): (String, Saved)| {
        let folder = saved.whole(&HubName::parse(&model)?)?.folder;
        let config: Value = read_json(&folder.path.join(CONFIG)).ok()?;
        let kind = config["text_config"]["model_type"].as_str().or(config["model_type"].as_str());
        Family::find("", Dialect::Transformers, kind?).ok()?;
        let shards = Shards::list(&folder, None);
        let files: Vec<_> = shards.iter().map(|shard| folder.path.join(shard)).collect();
        let found = FoundModel { model, tool: Tool::HuggingFaceHub, files, unused: Vec::new() };
        (!shards.is_empty()).then_some(found)
    };
    repositories(cache).filter_map(found).collect()
}

pub(super) fn owns(cache: &Path, path: &Path) -> bool {
    matches!(&names_below(cache, path)[..], [repository, _, ..] if repository.starts_with(PREFIX))
}

/// Each repository's id and folder.
fn repositories(cache: &Path) -> impl Iterator<Item = (String, Saved)> {
    names_in(cache).into_iter().filter_map(|name| {
        Some((name.strip_prefix(PREFIX)?.replacen("--", "/", 1), Saved::at(cache.join(&name))))
    })
}
