//! Least recently used: the baseline.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{
    Layer, LayerSet,
    layer::retain::retain,
    world::{Heat, Routes, Step},
};

pub(super) fn plugin(app: &mut App) {
    app.add_systems(Layer, score_by_recency.in_set(LayerSet::Retain).before(retain));
}

fn score_by_recency(
    step: Step,
    routes: Res<Routes>,
    mut clusters: Query<&mut Heat>,
    mut clock: Local<f64>,
) -> Result {
    *clock += 1.0;
    for (expert, members) in step.layer()?.experts.iter().enumerate() {
        for &cluster in members.iter().filter(|_| !routes.of(expert).is_empty()) {
            clusters.get_mut(cluster)?.0 = *clock;
        }
    }
    Ok(())
}
