//! Tells the user, before a command starts, when a model's name resolves to another tool's file.

use std::path::PathBuf;

use clap::ArgMatches;
use ganglion_model::{Cache, Quant, Source};

use crate::{output::note, paths::MODELS};

/// Prints the notes for each model argument. A model that cannot be opened is left for the command
/// to report.
pub fn announce(matches: &ArgMatches) {
    let (Some((_, arguments)), Ok(cache)) = (matches.subcommand(), Cache::from_env()) else {
        return;
    };
    for id in MODELS {
        let name = arguments.try_get_one::<PathBuf>(id).ok().flatten();
        let Some(Ok(source)) = name.filter(|name| !name.exists()).map(Source::open) else {
            continue;
        };
        // `--quant` does not apply to a draft model.
        let quant =
            arguments.try_get_one::<Quant>("quant").ok().flatten().filter(|_| id != "draft");
        for line in cache.notices(&source, quant.copied()) {
            note(format_args!("note: {line}"));
        }
    }
}
