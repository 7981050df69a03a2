//! Keep what earns the most hits for the time that it holds its place.
//!
//! An expert's chance of being needed at its layer's next turn comes from a logistic model, fitted
//! as the tokens go by, of how often it has been chosen and of what similar tokens chose. Its heat
//! is the time that keeping it costs for each hit, in steps, negated: a layer that has just run
//! waits a whole step for its next chance, and one that is about to run hardly waits at all.
//!
//! A dense layer's clusters are all needed by every token. Their heat stays at zero, above every
//! expert's.

mod history;
mod logistic;
mod scoring;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::Architecture;
use history::Rows;
use scoring::Forecast;

use crate::{Heat, Pass, PolicyApp, Stage, compute::Allocator};

pub(crate) fn plugin(app: &mut App) {
    app.replace(Stage::Retention, score_by_forecast);
}

/// What it keeps for a model, which the budget covers since it is the default.
pub(crate) fn state_bytes(Architecture { layers, .. }: &Architecture) -> usize {
    let routed = layers.iter().filter_map(|layer| layer.ffn.routing);
    let Some(most) = routed.clone().max_by_key(|it| it.experts * it.active) else { return 0 };
    Allocator::dry_run(|alloc| Forecast::declare(alloc, routed.count(), most.experts, most.active))
        .1
}

struct State {
    /// The layers that have a router, in order.
    routed: Vec<usize>,
    forecast: Forecast,
}

impl State {
    /// `None` for a model with more experts in a layer than the history can number.
    fn new(pass: &Pass) -> Option<Self> {
        let routed: Vec<_> =
            (0..pass.layers()).filter(|&layer| pass.active(layer).is_some()).collect();
        let experts = routed.iter().map(|&layer| pass.experts(layer)).max()?;
        let active = routed.iter().filter_map(|&layer| pass.active(layer)).max()?;
        u16::try_from(experts).ok()?;
        let forecast =
            Allocator::allocate(|it| Forecast::declare(it, routed.len(), experts, active));
        Some(Self { forecast: forecast.ok()?, routed })
    }
}

fn score_by_forecast(
    pass: Pass,
    mut heats: Query<&mut Heat>,
    mut state: Local<Option<State>>,
    mut rows: Local<Rows>,
) {
    if state.is_none() && pass.active(pass.layer()).is_some() {
        *state = State::new(&pass);
    }
    let Some(State { routed, forecast }) = &mut *state else { return };
    let Ok(layer) = routed.binary_search(&pass.layer()) else { return };
    rows.fill(&pass);
    forecast.observe(layer, pass.is_decode(), &rows, |layer, scores| {
        for (expert, &score) in scores.iter().enumerate() {
            for &cluster in pass.clusters(routed[layer], expert) {
                if let Ok(mut heat) = heats.get_mut(cluster) {
                    heat.0 = score.into();
                }
            }
        }
    });
}
