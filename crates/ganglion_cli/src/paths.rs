//! The paths on a command line, checked together before any command starts.
//!
//! They are found by their type, so a new option is an input until it is listed in [`OUTPUTS`].

use std::path::{Path, PathBuf};

use clap::ArgMatches;
use ganglion_model::{HubSettings, Output, Source, Tool, check_distinct};

use crate::failure::{Failure, Result};

/// The arguments that name a file to write.
const OUTPUTS: [&str; 5] = ["output", "trace", "record", "save_device", "plot"];
/// The arguments that name a model, which can consist of many files.
pub const MODELS: [&str; 3] = ["model", "draft", "against"];
/// The commands whose `output` is a pack. It may be the model's own, and the library checks what
/// else it may replace once it knows the architecture.
const PACK_WRITERS: [&str; 2] = ["pack", "train-predictor"];

/// Rejects an output whose folder does not exist, or that would overwrite an input, a model,
/// another output or another tool's file.
pub fn check(matches: &ArgMatches) -> Result {
    let Some((command, arguments)) = matches.subcommand() else { return Ok(()) };
    let paths = arguments.ids().flat_map(|id| {
        let values = arguments.try_get_many::<PathBuf>(id.as_str()).ok().flatten();
        values.into_iter().flatten().map(|path| (id.as_str(), path.clone()))
    });
    let (outputs, inputs): (Vec<_>, Vec<_>) = paths.partition(|(id, _)| OUTPUTS.contains(id));
    if outputs.is_empty() {
        return Ok(());
    }
    let writes_pack = PACK_WRITERS.contains(&command);
    // A file that the shell has opened as standard input is an input too.
    let mut in_use = vec![PathBuf::from("/dev/stdin")];
    for (id, path) in inputs {
        match MODELS.contains(&id) {
            true if writes_pack => {}
            true => in_use.extend(Source::open(path).iter().flat_map(Source::files)),
            false => in_use.push(path),
        }
    }
    for (id, path) in outputs {
        check_folder(&path)?;
        match id {
            "output" if writes_pack => check_distinct(&path, &in_use)?,
            "record" => Output::Recording.check(&path, &in_use)?,
            _ => Output::Text.check(&path, &in_use)?,
        }
        if let Some(tool) = Tool::owning(&path, &HubSettings::from_env()) {
            let problem = format!("the output would replace a file of {tool}'s. Give another path");
            return Err(Failure::in_file(path.display(), problem));
        }
        in_use.push(path);
    }
    Ok(())
}

/// Finds a mistyped path before the run, without making a file that a failed run would leave.
fn check_folder(path: &Path) -> Result {
    if path.is_dir() {
        return Err(Failure::in_file(path.display(), "this is a folder, not a file: name a file"));
    }
    let folder = path.with_file_name(".").metadata();
    folder.map(drop).map_err(|cause| Failure::io("write", path.display(), cause))
}
