//! `ganglion pack`: a model as one file that needs no conversion.

use std::path::PathBuf;

use bevy_ganglion::{Bytes, Cancel};
use clap::Args;

use crate::{
    failure::Result,
    input::TextInput,
    interrupt, loading,
    options::Resources,
    output::{mebibytes, note},
};

/// Convert a model to a pack: a single file that is ready to run on any CPU
#[derive(Args)]
pub struct Pack {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    model: PathBuf,
    /// Where to write the pack
    #[arg(short, long, value_name = "FILE.pack")]
    output: PathBuf,
    /// Split the pack into parts of at most this size, named FILE.pack.001, FILE.pack.002 and so on
    #[arg(long, value_name = "SIZE")]
    split: Option<Bytes>,
    /// Text file with which to profile a sparse model, whose neurons are then sorted by how often
    /// they activate [default: a built-in text]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Skip profiling, and keep a sparse model's neurons in their original order
    #[arg(long, conflicts_with = "calibration")]
    no_calibration: bool,
    #[command(flatten)]
    resources: Resources,
}

impl Pack {
    pub fn execute(self) -> Result {
        self.resources.note_lowered_memory();
        let cancel = Cancel::new();
        let mut builder =
            self.resources.apply(loading::builder(&self.model)).cancel_on(cancel.clone());
        if let Some(path) = &self.calibration {
            let input = TextInput::open(path)?;
            let text = input.prose()?;
            if !input.is_whole() {
                let size = mebibytes(text.len() as u64);
                note(format_args!(
                    "note: only the first {size:.0} MiB of {} is used",
                    input.name()
                ));
            }
            builder = builder.calibration(text);
        } else if self.no_calibration {
            builder = builder.without_calibration();
        }
        if let Some(most) = self.split {
            let parts =
                interrupt::cancelling(cancel, || builder.write_pack_parts(&self.output, most))?;
            parts.iter().for_each(|part| note(format_args!("Wrote {}", part.display())));
            if self.output.exists() {
                let name = self.output.display();
                note(format_args!(
                    "note: a file named {name} also exists, so open the parts as {name}.001"
                ));
            }
            return Ok(());
        }
        let size = interrupt::cancelling(cancel, || builder.write_pack(&self.output))?;
        note(format_args!("Wrote {} ({:.1} MiB)", self.output.display(), mebibytes(size.0)));
        Ok(())
    }
}
