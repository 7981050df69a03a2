//! `ganglion cache`: what has been converted, and getting its room back.

use std::{path::PathBuf, time::UNIX_EPOCH};

use clap::{Args, Subcommand};
use ganglion_model::{CacheEntry, CacheEntryKind, Progress, Quant};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    output::{self, note},
};

/// List the converted models that are kept, or remove some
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
}

/// List packs, partial downloads and profiles. This is the default
#[derive(Args)]
struct List {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Remove models' packs and partial downloads. The files that they were made from stay
#[derive(Args)]
#[group(required = true, multiple = false)]
struct Remove {
    /// A model as you run it or as it is listed, or one of the listed files
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// Remove everything, except what is being converted
    #[arg(long)]
    all: bool,
}

impl Cache {
    pub fn execute(self) -> Result {
        let cache = ganglion_model::Cache::from_env()?;
        match self.action.unwrap_or(Action::List(self.list)) {
            Action::List(list) => list.execute(&cache),
            Action::Remove(remove) => remove.execute(&cache),
        }
    }
}

impl List {
    fn execute(self, cache: &ganglion_model::Cache) -> Result {
        let (entries, folder) = (cache.entries()?, cache.folder().to_string_lossy());
        let bytes: u64 = entries.iter().map(|entry| entry.bytes).sum();
        if self.json {
            let entries: Vec<_> = entries.iter().map(to_json).collect();
            return output::print_json(
                &json!({"folder": folder, "bytes": bytes, "entries": entries}),
            );
        }
        if entries.is_empty() {
            return output::print(format_args!("Nothing is kept in {folder}\n"));
        }
        let titles =
            ["Model", "Kind", "Quantization", "Size", "Last used", "File"].map(String::from);
        let rows = entries.iter().map(|entry| to_row(entry, cache));
        let rows: Vec<_> = [titles.into()].into_iter().chain(rows).collect();
        output::print_aligned(&rows, |column| column != 3)?;
        output::print(format_args!("{} in {folder}\n", HumanBytes(bytes)))
    }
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

/// How much of a download need not be done again.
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
        // A mistyped name is found before anything goes.
        for model in &self.models {
            let found = cache.entries_of(model)?;
            if found.is_empty() {
                let problem = "it is not in the cache. `ganglion cache` lists what is";
                return Err(Failure::in_file(model.display(), problem));
            }
            entries.retain(|entry| found.iter().all(|new| new.path != entry.path));
            entries.extend(found);
        }
        // Last, so that its refusal keeps nothing else.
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
