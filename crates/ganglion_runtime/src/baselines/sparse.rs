//! Other ways to run a model with a predictor. They share the default's kernels.

use bevy_app::App;
use bevy_ecs::prelude::*;

use super::overlap;
use crate::{Pass, Placement, PolicyApp, Reading, Split, Stage};

/// LLM in a Flash (arXiv:2312.11514): a predictor, bundles, and a cache of the latest tokens'
/// neurons, with reads that block compute. Its window is as long as the whole budget allows, its
/// reads fill the device's queue, neighbours are merged, and it starts with the hottest neurons.
pub(super) fn llm_in_a_flash(app: &mut App) {
    read_as(app, Reading::Bundles);
    overlap::blocking(app);
    app.replace(Stage::Segments, only_neurons);
}

/// Gives the whole cache to single neurons, unless it can hold every cluster.
pub(super) fn only_neurons(mut split: ResMut<Split>) {
    let cache = split.cache_bytes();
    if cache == split.whole_bytes() { split.propose(cache, 0) } else { split.propose(0, cache) }
}

/// Reads every needed neuron for every token.
pub(super) fn no_cache(app: &mut App) {
    read_as(app, Reading::Bundles);
    app.replace(Stage::Prefetch, || {})
        .replace(Stage::Segments, |mut split: ResMut<Split>| split.propose(0, 0));
}

/// Leaves the dense queue without work.
pub(super) fn sparse_only(app: &mut App) {
    app.replace(Stage::Placement, |pass: Pass, mut placements: Query<&mut Placement>| {
        for cluster in pass.needed() {
            placements.get_mut(cluster).into_iter().for_each(|mut it| *it = Placement::Sparse);
        }
    });
}

/// Reads all misses in one `way`, however long it takes.
pub(super) fn read_as(app: &mut App, way: Reading) {
    app.replace(Stage::Reading, move |pass: Pass, mut readings: Query<&mut Reading>| {
        for cluster in pass.needed() {
            readings.get_mut(cluster).into_iter().for_each(|mut reading| *reading = way);
        }
    });
}
