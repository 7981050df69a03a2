//! Baselines that overlap less of a layer's reads with its compute than the default does.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{LayerSet, PolicyApp, Stage, wait_for_reads};

/// Computes nothing until all the reads have landed.
pub(super) fn blocking(app: &mut App) {
    app.replace(Stage::Prefetch, || {})
        .replace(Stage::Barrier, wait_for_reads().before(LayerSet::DenseCompute));
}

/// Computes the hits during the reads, and the misses once all have landed.
pub(super) fn by_matrix(app: &mut App) {
    app.replace(Stage::Prefetch, || {})
        .replace(Stage::Barrier, wait_for_reads().after(LayerSet::DenseCompute));
}
