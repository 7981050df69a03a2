//! Least recently used: the baseline.
//!
//! Layers are accessed cyclically, so LRU never hits once a token needs more than the cache holds.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, Pass, PolicyApp, Stage};

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Retention, score_by_recency);
}

fn score_by_recency(pass: Pass, mut heats: Query<&mut Heat>, mut clock: Local<f64>) -> Result {
    for (expert, _) in (0..pass.rows()).flat_map(|row| pass.choices(row)) {
        for &cluster in pass.clusters(pass.layer(), expert) {
            *clock += 1.0;
            heats.get_mut(cluster)?.0 = *clock;
        }
    }
    Ok(())
}
