//! The third stage: runs the written pack with its predictors, and compares it with the exact
//! model.

use std::io::{Read, Seek};

use bevy_ganglion::{
    Observation,
    lab::{kl_divergence, likeliest},
};
use ganglion_train::{Quality, Samples, Tally};

use super::{
    collect::Collected,
    job::Job,
    watch::{Watch, Watcher},
};
use crate::{
    failure::Result,
    loading::{self, Loading},
    output::note,
};

pub struct Evaluation {
    /// For each layer, what the engine computed against what fired in the exact model.
    pub layers: Vec<Quality>,
    /// The KL divergence from the exact model, in nats per token.
    pub kl_divergence: f64,
    /// The fraction of positions at which both models have the same most likely token.
    pub same_top_token: f64,
}

struct Comparison {
    exact: Samples,
    seen: usize,
    tally: Tally,
}

impl Watcher for Comparison {
    fn see(&mut self, seen: Observation) -> ganglion_train::Result<()> {
        self.tally.add(self.exact.shape().neurons, seen.predicted, self.exact.fired(self.seen)?);
        self.seen += 1;
        Ok(())
    }
}

pub fn judge(collected: Collected, job: &Job, tokens: &[u32]) -> Result<Evaluation> {
    let Collected { held_out, logits: mut file, .. } = collected;
    let watch = Watch::new();
    let builder = job.apply(loading::builder(&job.output)).trained_predictor(true);
    let mut engine = Loading::start(builder.observe(watch.observer()))?.finish()?;

    note("Running the model with its predictors on the held-out tokens");
    file.rewind().map_err(|cause| job.scratch_failed(cause))?;
    let compare = |exact| Comparison { exact, seen: 0, tally: Tally::default() };
    let layers = held_out.into_iter().map(compare).collect();
    let (mut exact, mut divergence, mut same) = (vec![0.0; job.vocab], 0.0, 0);
    let layers = watch.run(&mut engine, job, tokens, layers, |logits| {
        let bytes = bytemuck::cast_slice_mut(&mut exact);
        file.read_exact(bytes).map_err(|cause| job.scratch_failed(cause))?;
        divergence += kl_divergence(&exact, logits.values());
        same += usize::from(likeliest(&exact) == likeliest(logits.values()));
        Ok(())
    })?;
    Ok(Evaluation {
        layers: layers.iter().map(|layer| layer.tally.quality()).collect(),
        kl_divergence: divergence / tokens.len() as f64,
        same_top_token: same as f64 / tokens.len() as f64,
    })
}
