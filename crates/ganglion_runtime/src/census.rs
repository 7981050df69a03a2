//! Telling a [`Census`] what each decoded token needs, for a planner.

use std::sync::{Arc, Mutex};

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::Census;

use crate::{
    Layer, LayerSet, Pass,
    executor::spin_lock,
    neurons::Masks,
    world::{Settings, Step},
};

#[derive(Resource)]
struct Taken(Arc<Mutex<Census>>);

pub(crate) fn plugin(app: &mut App, census: Arc<Mutex<Census>>) {
    let systems = (count_needs, count_guesses).chain();
    app.insert_resource(Taken(census))
        .add_systems(Layer, systems.after(LayerSet::Predict).before(LayerSet::Lookup));
}

/// Whether the step is one token of a reply.
fn is_watched(step: &Step, settings: &Settings) -> bool {
    step.batch.is_decode && step.batch.rows() == 1 && step.batch.model == settings.model
}

fn count_needs(
    pass: Pass,
    step: Step,
    settings: Res<Settings>,
    masks: Res<Masks>,
    census: Res<Taken>,
    mut next: Local<usize>,
) -> Result {
    if !is_watched(&step, &settings) {
        return Ok(());
    }
    let (mut census, layer) = (spin_lock(&census.0), pass.layer());
    if layer == 0 {
        census.advance();
        *next = 0;
    }
    let bundles = step.layer()?.bundles.as_ref().filter(|_| census.is_by_neuron());
    let first = *next;
    for expert in 0..pass.experts(layer) {
        let clusters = *next..*next + pass.clusters(layer, expert).len();
        *next = clusters.end;
        for cluster in clusters.filter(|_| pass.choices(0).any(|(chosen, _)| chosen == expert)) {
            match bundles.map(|bundles| bundles.clusters[cluster - first].neurons.clone()) {
                Some(neurons) => {
                    let start = neurons.start;
                    census.need(cluster, masks.wanted(expert, neurons).map(|it| it - start));
                }
                None => census.need_all(cluster),
            }
        }
    }
    Ok(())
}

/// Scores what the layer before would have guessed, and then makes this layer's guesses.
fn count_guesses(
    pass: Pass,
    step: Step,
    settings: Res<Settings>,
    census: Res<Taken>,
    mut scores: Local<Vec<f32>>,
    mut ranked: Local<Vec<usize>>,
) {
    if is_watched(&step, &settings) && pass.layer() > 0 {
        let most = 2 * pass.choices(0).len();
        for (rank, &guess) in ranked.iter().take(most).enumerate() {
            spin_lock(&census.0).guess(rank, pass.choices(0).any(|(chosen, _)| chosen == guess));
        }
    }
    ranked.clear();
    if is_watched(&step, &settings)
        && let Some((_, scores)) = pass.next_router_scores(&mut scores).next()
    {
        ranked.extend(0..scores.len());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    }
}
