//! The first stage: collects the exact model's activations on both texts, and its held-out logits.

use std::io::Write;

use bevy_ganglion::{Engine, Observation};
use ganglion_flash::Uncached;
use ganglion_train::Samples;

use super::{
    job::Job,
    texts::Texts,
    watch::{Watch, Watcher},
};
use crate::{failure::Result, output::note, process};

pub struct Collected {
    /// For each layer.
    pub training: Vec<Samples>,
    pub held_out: Vec<Samples>,
    /// The exact model's logits for each held-out token.
    pub logits: Uncached,
}

impl Watcher for Samples {
    fn see(&mut self, seen: Observation) -> ganglion_train::Result<()> {
        self.push(seen.input, seen.fired)
    }
}

/// Runs both texts, then drops the engine, whose memory the next stage needs.
pub fn collect(
    mut engine: Engine,
    watch: &Watch<Samples>,
    job: &Job,
    texts: &Texts,
) -> Result<Collected> {
    let samples = || -> Result<Vec<_>> {
        let new = |(layer, &shape)| {
            Samples::new_in(&job.folder(), shape).map_err(|error| job.layer_failed(layer, error))
        };
        job.shapes.iter().enumerate().map(new).collect()
    };
    let (training, held_out) = (samples()?, samples()?);
    let file = tempfile::tempfile_in(job.folder()).map_err(|cause| job.scratch_failed(cause))?;
    let mut logits = Uncached::new(file);

    note(format_args!("Collecting activations on {} tokens", texts.training.len()));
    let training = watch.run(&mut engine, job, &texts.training, training, |_| Ok(()))?;
    note(format_args!("Running the exact model on {} held-out tokens", texts.held_out.len()));
    let held_out = watch.run(&mut engine, job, &texts.held_out, held_out, |exact| {
        let bytes = bytemuck::cast_slice(exact.values());
        logits.write_all(bytes).map_err(|cause| job.scratch_failed(cause))
    })?;
    drop(engine);
    process::release_heap();
    Ok(Collected { training, held_out, logits })
}
