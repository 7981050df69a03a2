//! `ganglion completions`: shell completion scripts.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{Command, failure::Result, output};

/// Print a shell completion script
#[derive(Args)]
pub struct Completions {
    /// The shell to generate the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result {
        // Given standard output itself, the generator would panic if that were closed.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "ganglion", &mut script);
        output::print(String::from_utf8_lossy(&script))
    }
}
