//! Belady's optimum: evict what is next needed furthest in the future. Only a replay knows that.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{Heat, NeuronCluster, Pass, PolicyApp, Stage, replay::Playback};

pub(super) fn plugin(app: &mut App) {
    // It reads nothing early, since a guess could only displace something better.
    app.register_required_components::<NeuronCluster, Uses>()
        .replace(Stage::Retention, score_by_next_use)
        .replace(Stage::Prefetch, || {});
}

/// The passes that will need a cluster, last first.
#[derive(Component, Default)]
struct Uses(Vec<usize>);

fn score_by_next_use(
    pass: Pass,
    playback: Res<Playback>,
    mut clusters: Query<(&mut Uses, &mut Heat)>,
    mut foreseen: Local<bool>,
) -> Result {
    let number = |step: usize, layer: usize| step * pass.layers() + layer;
    let now = number(playback.step, pass.layer());
    let score = |(mut uses, mut heat): (Mut<Uses>, Mut<Heat>)| {
        while uses.0.pop_if(|next| *next <= now).is_some() {}
        heat.0 = uses.0.last().map_or(f64::NEG_INFINITY, |&next| -(next as f64));
    };
    if !std::mem::replace(&mut *foreseen, true) {
        for (step, recorded) in playback.recording.steps.iter().enumerate().rev() {
            for (layer, record) in recorded.layers.iter().enumerate() {
                let chosen = record.choices.iter().map(|choice| choice.expert as usize);
                for &cluster in chosen.flat_map(|expert| pass.clusters(layer, expert)) {
                    clusters.get_mut(cluster)?.0.0.push(number(step, layer));
                }
            }
        }
    }
    // Every cluster at the start of a step, since policies sit out those that need no reads.
    if pass.layer() == 0 {
        clusters.iter_mut().for_each(score);
    }
    pass.needed().try_for_each(|cluster| Ok(clusters.get_mut(cluster).map(score)?))
}
