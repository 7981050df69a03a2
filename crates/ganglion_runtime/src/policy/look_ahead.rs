//! Prefetching by applying the next layer's router to this layer's input.
//!
//! The residual stream changes little from one layer to the next, so this predicts most of the experts. A
//! wrong prefetch delays the reads behind it, so only the most confident predictions are prefetched. Layers
//! that are needed whole need no prediction, and are prefetched as far as there are slots.

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::DEFAULT_DENSE_PREFETCH;

use crate::{Guesses, Pass, PolicyApp, Stage};

/// The share of a row's predicted experts that is prefetched, best first, unless the plan sets a depth. On
/// Granite the fifth of eight is right 94% of the time, and the eighth 58%.
const SURE_SHARE: f32 = 0.6;

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Prefetch, look_ahead);
}

#[derive(Default)]
pub(super) struct Scratch {
    scores: Vec<f32>,
    ranked: Vec<usize>,
    wanted: Vec<bool>,
}

pub(super) fn look_ahead(pass: Pass, mut guesses: ResMut<Guesses>, mut scratch: Local<Scratch>) {
    let next = pass.layer() + 1;
    // Past the last layer comes the next token's first.
    let upcoming = (next..pass.layer() + pass.layers()).map(|layer| layer % pass.layers());
    let whole = upcoming.take_while(|&layer| pass.needs_all(layer));
    let experts =
        whole.flat_map(|layer| (0..pass.experts(layer)).map(move |expert| (layer, expert)));
    let clusters = experts.flat_map(|(layer, expert)| pass.clusters(layer, expert));
    let missing = clusters.filter(|&&cluster| !pass.is_cached(cluster));
    guesses.extend(missing.take(pass.prefetch_depth().unwrap_or(DEFAULT_DENSE_PREFETCH)));

    let Some(active) = pass.active(next) else { return };
    let Scratch { scores, ranked, wanted } = &mut *scratch;
    let usual = (active as f32 * SURE_SHARE).ceil() as usize;
    let sure @ 1.. = pass.prefetch_depth().unwrap_or(usual).min(pass.experts(next)) else { return };
    wanted.clear();
    wanted.resize(pass.experts(next), false);
    for (_, scores) in pass.next_router_scores(scores) {
        ranked.clear();
        ranked.extend(0..scores.len());
        ranked.select_nth_unstable_by(sure - 1, |&a, &b| {
            scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
        });
        ranked[..sure].iter().for_each(|&expert| wanted[expert] = true);
    }
    let experts = (0..wanted.len()).filter(|&expert| wanted[expert]);
    guesses.extend(experts.flat_map(|expert| pass.clusters(next, expert)));
    // A single row's few prefetches are deferred, to fill the gap while attention runs. With many rows they
    // are submitted at once, to keep the queue full.
    if pass.rows() == 1 {
        guesses.defer();
    }
}
