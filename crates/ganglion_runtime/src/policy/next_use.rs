//! Keep what is expected to be needed soonest.
//!
//! An expert that a share `p` of tokens choose is next needed in `1 / p` tokens, counted from when
//! its layer comes round. A dense layer's clusters are all needed by every token, so the choice
//! there is only where the misses fall: evenly over the layers, so that flash never waits.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{
    Layer, LayerSet, Token, TokenSet,
    layer::retain::retain,
    world::{Heat, Model, NeuronCluster, Routes, Step},
};

/// How much of each average one token replaces.
const RATES: [f32; 3] = [1.0, 1.0 / 12.0, 1.0 / 64.0];
/// How much each average counts.
const BLEND: [f32; 3] = [0.1, 0.35, 0.55];

/// The share of tokens that needed a cluster, in the last step, lately, and over a longer time.
#[derive(Component, Default)]
struct Frequency([f32; 3]);

pub(super) fn plugin(app: &mut App) {
    app.register_required_components::<NeuronCluster, Frequency>()
        .add_systems(Token, score_dense_layers.run_if(run_once).before(TokenSet::Admit))
        .add_systems(Layer, score_experts.in_set(LayerSet::Retain).before(retain));
}

/// Ranks dense clusters above every expert, and by their place in their layer.
fn score_dense_layers(models: Query<&Model>, mut clusters: Query<&mut Heat>) -> Result {
    let layers = models.iter().flat_map(|model| model.layers.iter().enumerate());
    for (depth, layer) in layers.filter(|(_, layer)| layer.router.is_none()) {
        // The golden ratio spreads a last, partly kept rank over the layers too.
        let offset = (depth as f64 * 0.618_034).fract();
        for (index, cluster) in layer.clusters().enumerate() {
            clusters.get_mut(cluster)?.0 =
                2.0 - (index as f64 + offset) / layer.experts[0].len() as f64;
        }
    }
    Ok(())
}

/// Scores this layer's experts by the pass in which each is next expected, negated. Those that
/// were loaded at the start are thus kept until the first prompt has reached them.
fn score_experts(
    step: Step,
    routes: Res<Routes>,
    mut clusters: Query<(&mut Heat, &mut Frequency)>,
    mut passes: Local<f64>,
) -> Result {
    let layer = step.layer()?;
    let Some(routing) = layer.spec.ffn.routing else {
        return Ok(());
    };
    *passes += 1.0 / step.model()?.layers.len() as f64;
    let tokens = routes.rows.len() / routing.active;
    // A prompt's tokens say less about the reply than its own do, so they count for no more than a few.
    let kept = RATES.map(|rate| (1.0 - rate).powi(tokens.min(16) as i32));
    for (expert, members) in layer.experts.iter().enumerate() {
        let share = routes.of(expert).len() as f32 / tokens.max(1) as f32;
        for &cluster in members {
            let (mut heat, mut frequency) = clusters.get_mut(cluster)?;
            frequency.0 = [0, 1, 2].map(|i| frequency.0[i] * kept[i] + share * (1.0 - kept[i]));
            let chance: f32 = frequency.0.iter().zip(BLEND).map(|(share, part)| share * part).sum();
            heat.0 = -(*passes + 1.0 / f64::from(chance.max(1e-6)));
        }
    }
    Ok(())
}
