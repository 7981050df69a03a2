//! `ganglion cache`: lists converted models and other tools' models, and frees disk space.

use std::{
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use clap::{Args, Subcommand};
use ganglion_model::{
    CacheEntry, CacheEntryKind, FoundModel, HubSettings, Progress, Quant, Source, SourceState, Tool,
};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    output::{self, note},
};

/// List or remove converted models, and list the models that other tools have downloaded
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Cache {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    list: List,
}

#[derive(Subcommand)]
enum Action {
    #[command(alias = "ls")]
    List(List),
    #[command(alias = "rm")]
    Remove(Remove),
    Prune(Prune),
}

/// List cached packs, partial downloads and device profiles, then other tools' models (default)
#[derive(Args)]
struct List {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Remove models' cached packs and partial downloads. Source files are not touched
#[derive(Args)]
#[group(required = true, multiple = false)]
struct Remove {
    /// A model's name, as given to `run` or shown by `cache list`, or one of the listed files
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// Remove everything except conversions in progress
    #[arg(long)]
    all: bool,
}

/// Remove packs whose local source was deleted or changed. Downloaded models are kept
#[derive(Args)]
struct Prune {
    /// Print what would be removed, without removing anything
    #[arg(long)]
    dry_run: bool,
}

impl Cache {
    pub fn execute(self) -> Result {
        let cache = ganglion_model::Cache::from_env()?;
        match self.action.unwrap_or(Action::List(self.list)) {
            Action::List(list) => list.execute(&cache),
            Action::Remove(remove) => remove.execute(&cache),
            Action::Prune(prune) => prune.execute(&cache),
        }
    }
}

impl List {
    fn execute(self, cache: &ganglion_model::Cache) -> Result {
        let (entries, found) = (cache.entries()?, FoundModel::all(&HubSettings::from_env()));
        if self.json {
            return output::print_json(&json!({
                "folder": cache.folder().to_string_lossy(),
                "bytes": total_bytes(&entries),
                "entries": entries.iter().map(to_json).collect::<Vec<_>>(),
                "found": found.iter().map(found_to_json).collect::<Vec<_>>(),
            }));
        }
        print_entries(&entries, cache)?;
        print_found(&found)
    }
}

fn total_bytes(entries: &[CacheEntry]) -> u64 {
    entries.iter().map(|entry| entry.bytes).sum()
}

fn print_entries(entries: &[CacheEntry], cache: &ganglion_model::Cache) -> Result {
    let folder = cache.folder().display();
    if entries.is_empty() {
        return output::print(format_args!("Nothing is kept in {folder}\n"));
    }
    let titles = ["Model", "Kind", "Quantization", "Size", "Last used", "File"].map(String::from);
    let rows = entries.iter().map(|entry| to_row(entry, cache));
    let rows: Vec<_> = [titles.into()].into_iter().chain(rows).collect();
    output::print_aligned(&rows, |column| column != 3)?;
    output::print(format_args!("{} in {folder}\n", HumanBytes(total_bytes(entries))))
}

fn print_found(found: &[FoundModel]) -> Result {
    if found.is_empty() {
        return Ok(());
    }
    output::print("\nOther tools' models, which need no download and are never removed:\n")?;
    let to_row = |it: &FoundModel| {
        vec![one_line(&it.model), it.tool.to_string(), HumanBytes(it.bytes()).to_string()]
    };
    let titles = ["Model", "Tool", "Size"].map(String::from);
    let rows: Vec<_> = [titles.into()].into_iter().chain(found.iter().map(to_row)).collect();
    output::print_aligned(&rows, |column| column != 2)
}

/// Escapes line feeds and tabs, which reach a terminal unchanged and would let a name forge a row.
fn one_line(name: &str) -> String {
    name.replace('\n', "\\n").replace('\t', "\\t")
}

fn found_to_json(found: &FoundModel) -> serde_json::Value {
    json!({
        "model": found.model,
        "tool": found.tool.to_string(),
        "bytes": found.bytes(),
        "files": found.files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>(),
    })
}

fn kind(entry: &CacheEntry) -> &'static str {
    match entry.kind {
        CacheEntryKind::Pack => "pack",
        CacheEntryKind::Partial(_) => "partial",
        CacheEntryKind::Converting => "converting",
        CacheEntryKind::Profile => "profile",
        _ => "other",
    }
}

fn quant(entry: &CacheEntry) -> Option<&'static str> {
    (entry.kind != CacheEntryKind::Profile).then(|| entry.quant.map_or("kept", Quant::name))
}

/// The fraction of a resumable download that is complete.
fn downloaded_share(entry: &CacheEntry) -> Option<f64> {
    let CacheEntryKind::Partial(Some(Progress { done, total })) = entry.kind else { return None };
    Some(done as f64 / total.max(1) as f64)
}

fn to_json(entry: &CacheEntry) -> serde_json::Value {
    json!({
        "model": entry.model,
        "kind": kind(entry),
        "quant": quant(entry),
        "bytes": entry.bytes,
        "downloaded_share": downloaded_share(entry),
        "last_used_unix_s": entry.last_used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "path": entry.path.to_string_lossy(),
        "source": entry.source.as_deref().map(Path::to_string_lossy),
    })
}

fn to_row(entry: &CacheEntry, cache: &ganglion_model::Cache) -> Vec<String> {
    let share = downloaded_share(entry).map(|share| format!(", {:.0}%", (100.0 * share).floor()));
    vec![
        entry.model.clone(),
        kind(entry).to_owned() + &share.unwrap_or_default(),
        quant(entry).unwrap_or_default().to_owned(),
        HumanBytes(entry.bytes).to_string(),
        format!("{} ago", HumanDuration(entry.last_used.elapsed().unwrap_or_default())),
        entry.path.strip_prefix(cache.folder()).unwrap_or(&entry.path).display().to_string(),
    ]
}

impl Remove {
    fn execute(self, cache: &ganglion_model::Cache) -> Result {
        let mut entries = if self.all { cache.entries()? } else { Vec::new() };
        // Check every name before removing anything.
        for model in &self.models {
            let found = cache.entries_of(model)?;
            if found.is_empty() {
                let problem = match owner_of(model) {
                    Some(tool) => {
                        format!("it is {tool}'s, and is not in the cache. Remove it with that tool")
                    }
                    None => "it is not in the cache. Run `ganglion cache` for a list".to_owned(),
                };
                return Err(Failure::in_file(model.display(), problem));
            }
            entries.retain(|entry| found.iter().all(|new| new.path != entry.path));
            entries.extend(found);
        }
        // Removing a conversion in progress fails, so try those last, after the others are removed.
        entries.sort_by_key(|entry| entry.kind == CacheEntryKind::Converting);
        for entry in entries {
            if self.all && entry.kind == CacheEntryKind::Converting {
                note(format_args!("note: {} stays, since it is being converted", entry.model));
                continue;
            }
            cache.remove(&entry)?;
            note(format_args!("Removed {} ({})", entry.path.display(), HumanBytes(entry.bytes)));
        }
        Ok(())
    }
}

/// The other tool that owns a model, found by the model's name or path.
fn owner_of(model: &Path) -> Option<Tool> {
    let hub = HubSettings::from_env();
    let opened = || Some(Source::open(model).ok()?.found()?.tool);
    let listed = || Some(FoundModel::all(&hub).iter().find(|it| model == &*it.model)?.tool);
    Tool::owning(model, &hub).or_else(opened).or_else(listed)
}

impl Prune {
    fn execute(self, cache: &ganglion_model::Cache) -> Result {
        let (verb, mut freed) = (if self.dry_run { "Would remove" } else { "Removed" }, 0);
        for entry in cache.entries()? {
            let source = entry.source.as_deref().map(Path::to_string_lossy).unwrap_or_default();
            let source = one_line(&source);
            let (is_pruned, reason) = match cache.source_state(&entry) {
                Some(SourceState::Gone) => (true, format!("{source} has gone")),
                Some(SourceState::Changed) => (true, format!("{source} has changed")),
                Some(SourceState::Unreachable) => {
                    (false, format!("{source} is on a disk that is not mounted, or is unreadable"))
                }
                Some(SourceState::Unknown) => (false, "its source is not known".to_owned()),
                _ => continue,
            };
            let (path, size) = (entry.path.display(), HumanBytes(entry.bytes));
            if !is_pruned {
                let file = entry.path.file_name().unwrap_or_default().display();
                note(format_args!(
                    "note: {} ({size}) stays, since {reason}. `ganglion cache remove {file}` removes it",
                    entry.model
                ));
                continue;
            }
            if !self.dry_run {
                cache.remove(&entry)?;
            }
            note(format_args!("{verb} {path} ({size}), since {reason}"));
            freed += entry.bytes;
        }
        note(format_args!("{verb} {} in all", HumanBytes(freed)));
        Ok(())
    }
}
