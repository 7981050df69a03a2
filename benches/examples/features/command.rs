//! Through `ganglion run`, which loads the model each time.

use std::{
    fs,
    io::{self, Read},
    process::Stdio,
    time::Instant,
};

use ganglion_benches::Outcome;

use crate::{
    Interface, Setup, Times,
    cases::{Case, Feature},
};

struct Run<'a>(&'a Setup<'a>);

pub fn start<'a>(setup: &'a Setup) -> Outcome<Box<dyn Interface + 'a>> {
    Ok(Box::new(Run(setup)))
}

impl Interface for Run<'_> {
    fn time(&mut self, case: &Case) -> Outcome<Option<Times>> {
        let (mut command, schema_file) = (self.0.command("run"), self.0.scratch.join("schema"));
        match (&case.feature, case.prompts.len()) {
            (Feature::Plain, 1) => {}
            // The candidates of one prompt are its only replies at once.
            (Feature::Plain, replies) => _ = command.args(["--best-of", &replies.to_string()]),
            (Feature::Schema(schema), _) => {
                fs::write(&schema_file, schema.to_string())?;
                command.arg("--json-schema").arg(schema_file);
            }
            _ => return Ok(None),
        }
        command.args(["--seed", "0", "--no-think", "--ignore-eos", "-n", &case.tokens.to_string()]);
        command.args(["-p", &case.prompts[0]]).stdin(Stdio::null());

        let start = Instant::now();
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let text = child.stdout.as_mut().ok_or("the command has no output")?;
        io::copy(&mut text.take(1), &mut io::sink())?;
        let (first, output) = (start.elapsed(), child.wait_with_output()?);
        match output.status.success() {
            true => Ok(Some([first, start.elapsed()])),
            false => Err(String::from_utf8_lossy(&output.stderr).trim().into()),
        }
    }
}
