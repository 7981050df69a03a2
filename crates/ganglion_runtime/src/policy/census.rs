//! Reporting what each decoded token needs to a [`ActivationRecorder`], for the planner.

use std::sync::{Arc, Mutex};

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::ActivationRecorder;

use super::Pass;
use crate::{
    executor::spin_lock,
    schedule::{Layer, LayerSet},
    step::{Batch, Masks},
    weights::{Models, NeuronCluster},
};

#[derive(Resource)]
struct Taken(Arc<Mutex<ActivationRecorder>>);

pub(crate) fn plugin(app: &mut App, census: Arc<Mutex<ActivationRecorder>>) {
    let systems = (count_needs, count_prefetches).chain();
    app.insert_resource(Taken(census))
        .add_systems(Layer, systems.after(LayerSet::Predict).before(LayerSet::Lookup));
}

/// Whether the step is one token of a reply.
fn is_watched(batch: &Batch, models: &Models) -> bool {
    batch.is_decode && batch.rows() == 1 && batch.model == models.main
}

fn count_needs(
    pass: Pass,
    (batch, models, masks): (Res<Batch>, Res<Models>, Res<Masks>),
    clusters: Query<&NeuronCluster>,
    census: Res<Taken>,
    mut first: Local<usize>,
) -> Result {
    if !is_watched(&batch, &models) {
        return Ok(());
    }
    let (mut census, layer) = (spin_lock(&census.0), pass.layer());
    if layer == 0 {
        census.advance();
        *first = 0;
    }
    for &cluster in pass.choices(0).flat_map(|(expert, _)| pass.clusters(layer, expert)) {
        let cluster = clusters.get(cluster)?;
        let wanted = masks.wanted(cluster.expert(), cluster.neurons());
        match census.is_by_neuron() && masks.capacity(1) > 0 {
            true => census.need(*first + cluster.index, wanted.map(|it| it - cluster.first_neuron)),
            false => census.need_all(*first + cluster.index),
        }
    }
    *first +=
        (0..pass.experts(layer)).map(|expert| pass.clusters(layer, expert).len()).sum::<usize>();
    Ok(())
}

/// Scores what the layer before would have prefetched, and then ranks the next layer's experts.
fn count_prefetches(
    pass: Pass,
    (batch, models): (Res<Batch>, Res<Models>),
    census: Res<Taken>,
    mut scores: Local<Vec<f32>>,
    mut ranked: Local<Vec<usize>>,
) {
    if is_watched(&batch, &models) && pass.layer() > 0 {
        let most = 2 * pass.choices(0).len();
        for (rank, &guess) in ranked.iter().take(most).enumerate() {
            spin_lock(&census.0).guess(rank, pass.choices(0).any(|(chosen, _)| chosen == guess));
        }
    }
    ranked.clear();
    if is_watched(&batch, &models)
        && let Some((_, scores)) = pass.next_router_scores(&mut scores).next()
    {
        ranked.extend(0..scores.len());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    }
}
