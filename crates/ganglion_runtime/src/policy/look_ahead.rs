//! Prefetch by asking the next layer's router about this layer's input.
//!
//! The residual stream changes little from one layer to the next, so that finds most of the
//! experts. A wrong guess delays the reads behind it, so only the surest are made.
//! Dense layers need no guessing, and are read ahead as far as there are slots.

use bevy_app::{App, Plugin};
use bevy_ecs::prelude::*;
use ganglion_kernels::GridMut;

use crate::{
    Layer, LayerSet,
    layer::{predict::live_rows, prefetch::prefetch},
    world::{
        BAND_ROWS, Choice, Compute, Guesses, LayerId, Normed, Residency, Step, choose_experts,
    },
};

/// The share of a row's guessed experts that are read, best first. On Granite the fifth of eight is
/// right 94% of the time, and the eighth 58%.
const SURE_SHARE: f32 = 0.6;
/// How many of a dense model's missing clusters to list, which is more than there are slots for.
const DENSE_GUESSES: usize = 64;

pub(crate) struct LookAheadPlugin;

impl Plugin for LookAheadPlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Layer, guess.in_set(LayerSet::Prefetch).before(prefetch));
    }
}

#[derive(Default)]
struct Scratch {
    rows: Vec<u32>,
    scores: Vec<f32>,
    choices: Vec<Choice>,
    wanted: Vec<bool>,
}

fn guess(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    clusters: Query<&Residency>,
    mut guesses: ResMut<Guesses>,
    mut scratch: Local<Scratch>,
) -> Result {
    guesses.clusters.clear();
    guesses.deferred = false;
    let model = step.model()?;
    let _span = compute.recorder.span("guess", step.args());
    let missing = |cluster: &Entity| matches!(clusters.get(*cluster), Ok(Residency::Flash));
    let next = LayerId(step.layer_id().0 + 1);

    // Past the last layer comes the next token's first.
    let upcoming = model.layers.iter().cycle().skip(next.0).take(model.layers.len() - 1);
    let dense = upcoming.take_while(|layer| layer.router.is_none());
    guesses
        .clusters
        .extend(dense.flat_map(|layer| layer.clusters()).filter(missing).take(DENSE_GUESSES));

    let Some(layer) = model.layers.get(next.0) else { return Ok(()) };
    let (Some(routing), Some(router)) = (layer.spec.ffn.routing, layer.router) else {
        return Ok(());
    };
    let Scratch { rows, scores, choices, wanted } = &mut *scratch;
    let inputs = normed.0.inputs(step.batch.rows(), router.cols);
    let sure = (routing.active as f32 * SURE_SHARE).ceil() as usize;
    // A few guesses fill the gap while attention runs. Sent sooner they would hold up this layer's
    // reads, on a device that serves its queue together. A prefill's keep the queue from running dry.
    guesses.deferred = step.batch.rows() <= BAND_ROWS;
    rows.clear();
    rows.extend(live_rows(&step, next)?);
    wanted.clear();
    wanted.resize(routing.experts, false);
    for band in rows.chunks(BAND_ROWS) {
        scores.resize(band.len() * routing.experts, 0.0);
        compute.kernels.matmul(
            step.matrix(router)?,
            inputs.picked(band),
            GridMut::new(scores, routing.experts),
        );
        for (&row, scores) in band.iter().zip(scores.chunks(routing.experts)) {
            choices.clear();
            choose_experts(routing, row, scores, choices);
            choices[..sure].iter().for_each(|choice| wanted[choice.expert as usize] = true);
        }
    }
    let experts = layer.experts.iter().zip(&*wanted).filter(|(_, wanted)| **wanted);
    guesses
        .clusters
        .extend(experts.flat_map(|(members, _)| members.iter().copied()).filter(missing));
    Ok(())
}
