//! `ganglion completions`: a script with which a shell completes commands and options.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{Command, failure::Result, output};

/// Print a script with which a shell completes commands and options
#[derive(Args)]
pub struct Completions {
    /// The shell to write it for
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
