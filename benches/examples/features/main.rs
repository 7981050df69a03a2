//! Times each feature through each interface, on small and large inputs.
//!
//! ```sh
//! cargo build --release && cargo run --release --example features -- MODEL...
//! ```
//!
//! A cell has the milliseconds to the first text and to the end, by the caller's clock. For saving,
//! it has those to save and to restore. Only the command's include loading. Nothing is drafted.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

mod cases;
mod command;
mod library;
mod plugin;
mod server;

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use bevy_ganglion::{EngineBuilder, prelude::*};
use cases::Case;
use clap::Parser;
use ganglion_benches::Outcome;

#[derive(Parser)]
struct Options {
    #[arg(required = true)]
    models: Vec<PathBuf>,
    #[arg(long, default_value = "8GiB")]
    memory: Bytes,
    /// Only the cases whose names have this in them.
    #[arg(long, default_value = "")]
    only: String,
}

/// What every interface is started with.
struct Setup<'a> {
    model: &'a Path,
    memory: Bytes,
    /// The `ganglion` command.
    program: PathBuf,
    /// A folder for files that are not kept.
    scratch: &'a Path,
}

impl Setup<'_> {
    fn builder(&self) -> EngineBuilder {
        Engine::builder(self.model).memory(self.memory).preload().no_drafts()
    }

    /// The same settings, for a `verb` of the command.
    fn command(&self, verb: &str) -> std::process::Command {
        let mut command = std::process::Command::new(&self.program);
        command.arg(verb).arg(self.model).args(["--preload", "--draft", "none", "--memory"]);
        command.arg(format!("{}MiB", self.memory.0 >> 20));
        command
    }
}

/// The two figures of a cell.
type Times = [Duration; 2];

/// One way to call the engine.
trait Interface {
    /// `None` if it does not offer the feature.
    fn time(&mut self, case: &Case) -> Outcome<Option<Times>>;
}

type Start = for<'a> fn(&'a Setup) -> Outcome<Box<dyn Interface + 'a>>;

const INTERFACES: [(&str, Start); 4] = [
    ("`Engine`", library::start),
    ("Plugin", plugin::start),
    ("Server", server::start),
    ("Command", command::start),
];

fn main() -> Outcome {
    let (options, scratch) = (Options::parse(), tempfile::tempdir()?);
    for model in &options.models {
        let program = env::current_exe()?.with_file_name("..").join("ganglion");
        let setup = Setup { model, memory: options.memory, program, scratch: scratch.path() };
        let mut cases = cases::all(&setup.builder().prepare()?)?;
        cases.retain(|case| case.name.contains(&options.only));

        // One engine at a time has the machine.
        let mut rows: Vec<_> = cases.iter().map(|case| vec![case.name.clone()]).collect();
        for (_, start) in INTERFACES {
            let mut interface = start(&setup)?;
            for (case, row) in cases.iter().zip(&mut rows) {
                row.push(match interface.time(case) {
                    Ok(Some([first, last])) => format!("{}; {}", millis(first), millis(last)),
                    Ok(None) => String::new(),
                    Err(error) => format!("Failed: {error}"),
                });
            }
        }
        let names = INTERFACES.map(|(name, _)| name).join(" | ");
        println!("| {} | {names} |\n|---|---|---|---|---|", model.display());
        rows.iter().for_each(|row| println!("| {} |", row.join(" | ")));
    }
    Ok(())
}

fn millis(time: Duration) -> String {
    format!("{:.0}", 1e3 * time.as_secs_f64())
}
