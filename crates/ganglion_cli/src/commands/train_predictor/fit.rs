//! The second stage: one layer's predictor at a time is trained, and written into the pack.

use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use bevy_ganglion::{Cancel, PreparedEngine};
use ganglion_model::{Conversion, Pack, TrainedPredictor};
use ganglion_train::{Options, Quality, Samples, train};

use super::{collect::Collected, job::Job};
use crate::{
    failure::{Failure, Result},
    interrupt,
    output::note,
    process,
};

/// The pack that a converted model runs from.
pub fn open_source(engine: &PreparedEngine) -> Result<Pack> {
    let lost = || Failure::Error("the model's pack has no path. Run `ganglion pack` first".into());
    Ok(Pack::open(engine.weights_path().ok_or_else(lost)?)?)
}

/// Trains the predictors and writes the pack, consuming the training samples. Returns the pack's
/// size, and each predictor's quality in isolation on the held-out samples.
pub fn write(source: Pack, collected: &mut Collected, job: &Job) -> Result<(u64, Vec<Quality>)> {
    let cancel = Cancel::new();
    let layers = collected.training.drain(..).zip(&mut collected.held_out);
    let state = Mutex::new((layers, Vec::new(), None));
    let next = |layer| {
        let (layers, qualities, failure) =
            &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
        let (training, held_out) = layers.next().expect("each layer is asked for once");
        let (predictor, quality) =
            fit(layer, training, held_out, job, &cancel).map_err(|error| {
                *failure = Some(job.layer_failed(layer, error));
                ganglion_model::Error::Cancelled
            })?;
        qualities.push(quality);
        Ok(predictor)
    };

    // A conversion checks an `AtomicBool` after each progress report, so relay the cancellation to
    // it.
    let stop = AtomicBool::new(false);
    let mut relay = |_| stop.store(cancel.is_cancelled(), Ordering::Relaxed);
    let Options { rank, threads, .. } = job.options;
    let conversion =
        Conversion { quant: None, threads, progress: Some(&mut relay), cancel: Some(&stop) };
    let written = interrupt::cancelling(cancel.clone(), || {
        note(format_args!("Training predictors of rank {rank}"));
        source.with_predictors(rank, next, &job.output, conversion)
    });
    let (_, qualities, failure) = state.into_inner().unwrap_or_else(PoisonError::into_inner);
    let size = written.map_err(|error| failure.unwrap_or_else(|| error.into()))?.len();
    process::release_heap();
    Ok((size, qualities))
}

fn fit(
    layer: usize,
    mut training: Samples,
    held_out: &mut Samples,
    job: &Job,
    cancel: &Cancel,
) -> ganglion_train::Result<(TrainedPredictor, Quality)> {
    let predictor = train(&mut training, &job.options, || !cancel.is_cancelled())?;
    let quality = predictor.scores(held_out, job.options.threads)?.at_threshold();
    let [recall, density] = [quality.recall, quality.density].map(|share| 100.0 * share);
    note(format_args!("  layer {layer}: recall {recall:.1}%, density {density:.1}%"));
    let [first, first_bias, second, second_bias] = predictor.into_parts();
    Ok((TrainedPredictor { first, first_bias, second, second_bias }, quality))
}
