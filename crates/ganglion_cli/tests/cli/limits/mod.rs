//! Past each limit in `docs/limits.md` comes a refusal that names it.
//!
//! On Linux the command runs under caps on its memory, its stack and its CPU time, so one that
//! reads, builds or loops its way through an input first is killed instead.

mod models;
mod saved;
mod templates;
mod text;

use std::{fs::File, io::Write, process::Command};

use crate::support::{Outcome, Sandbox};

/// 128 MiB of memory, the 2 MiB of stack that Rust gives a thread, and ten seconds of CPU time.
const CAPS: &str = r#"ulimit -d 131072 && ulimit -s 2048 && ulimit -t 10 && exec "$0" "$@""#;

impl Sandbox {
    /// Runs under the caps, with `input` repeated on standard input for as long as that is read.
    fn capped_on(&self, input: &str, arguments: &str) -> Outcome {
        let mut command = self.command(arguments);
        if cfg!(target_os = "linux") {
            let mut shell = Command::new("sh");
            shell.args(["-c", CAPS]).arg(command.get_program()).args(command.get_args());
            command = self.confine(shell);
        }
        let (mut child, input) = (command.spawn().unwrap(), input.repeat(4096));
        let mut stdin = child.stdin.take().unwrap();
        while !input.is_empty() && stdin.write_all(input.as_bytes()).is_ok() {}
        drop(stdin);
        Outcome::of(child)
    }

    fn capped(&self, arguments: &str) -> Outcome {
        self.capped_on("", arguments)
    }

    /// Writes a file that starts with `bytes`, and is twice as large as the cap on memory.
    fn write_huge(&self, name: &str, bytes: &[u8]) {
        let mut file = File::create(self.path(name)).unwrap();
        file.write_all(bytes).and_then(|()| file.set_len(256 << 20)).unwrap();
    }
}
