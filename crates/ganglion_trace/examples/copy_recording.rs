//! Reads a recording or a route trace in CSV, and writes it as a recording that `NumPy` can load.
//!
//! `cargo run --example copy_recording -- qwen.route.csv qwen.npz`

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use ganglion_trace::recording::{Recording, RecordingWriter};

fn copy() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [from, to] = &paths[..] else { return Err("usage: copy_recording FROM TO".into()) };
    let recording = Recording::open(from)?;
    let mut writer = RecordingWriter::create(to, &recording.geometry, recording.tuning.clone())?;
    for step in &recording.steps {
        writer.begin_step(&step.rows, step.decode, step.cache_bytes, step.cold_share)?;
        for layer in &step.layers {
            writer.layer(&layer.choices, &layer.next_scores, &layer.scores, &layer.inputs)?;
            writer.neurons(&layer.predicted, &layer.open)?;
        }
    }
    Ok(writer.finish()?)
}

fn main() -> ExitCode {
    let Err(error) = copy() else { return ExitCode::SUCCESS };
    _ = writeln!(io::stderr(), "error: {error}");
    ExitCode::FAILURE
}
