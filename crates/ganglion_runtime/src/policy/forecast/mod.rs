//! The default retention policy: keep the experts that give the most hits per unit of time in the cache.
//!
//! An online logistic model predicts the chance that an expert is needed the next time its layer runs, from
//! how often it has been chosen and from what similar tokens chose. Its heat is minus the expected number of
//! steps that it occupies its slot per hit. An expert of a layer that has just run waits a whole step for its
//! next chance, while one whose layer is about to run hardly waits at all.
//!
//! Every token needs all of a dense layer's clusters. Their heat stays at zero, above every expert's.
//!
//! In decoding, this runs in parallel with the layer's compute, and takes effect from the next layer. In
//! prefill, a layer needs its own heats immediately, to choose which of its many reads to keep.

mod history;
mod logistic;
mod scoring;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::Architecture;
use history::Rows;
use scoring::Forecast;

use crate::{
    Heat, LayerSet, Pass, Stage, compute::Allocator, stage::replace_anywhere, weights::rank_ahead,
};

/// The discount on the cost of an expert that sticky routing favours. Keeping such experts at any cost would
/// read more, since some are a whole step from their next use.
const FAVOURED_COST: f32 = 0.6;

pub(crate) fn plugin(app: &mut App) {
    let systems = (
        forecast_for_prompt.in_set(Stage::Retention),
        (forecast_for_replies, rank_ahead).chain().in_set(LayerSet::Learn),
    );
    replace_anywhere(app.init_resource::<Forecaster>(), Stage::Retention, systems.into_configs());
}

/// The size of this policy's state. The memory budget includes it, since this is the default policy.
pub(crate) fn state_bytes(Architecture { layers, .. }: &Architecture) -> usize {
    let routed = layers.iter().filter_map(|layer| layer.ffn.routing);
    let Some(most) = routed.clone().max_by_key(|it| it.experts * it.active) else { return 0 };
    Allocator::dry_run(|alloc| Forecast::declare(alloc, routed.count(), most.experts, most.active))
        .1
}

#[derive(Default, Resource)]
struct Forecaster {
    state: Option<State>,
    rows: Rows,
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

fn forecast_for_prompt(pass: Pass, heats: Query<&mut Heat>, mut forecaster: ResMut<Forecaster>) {
    if !pass.is_decode() {
        write_heats(&pass, heats, &mut forecaster);
    }
}

fn forecast_for_replies(pass: Pass, heats: Query<&mut Heat>, mut forecaster: ResMut<Forecaster>) {
    if pass.is_decode() {
        write_heats(&pass, heats, &mut forecaster);
    }
}

fn write_heats(
    pass: &Pass,
    mut heats: Query<&mut Heat>,
    Forecaster { state, rows }: &mut Forecaster,
) {
    if state.is_none() && pass.active(pass.layer()).is_some() {
        *state = State::new(pass);
    }
    let Some(State { routed, forecast }) = state else { return };
    let Ok(layer) = routed.binary_search(&pass.layer()) else { return };
    rows.fill(pass);
    forecast.observe(layer, pass.is_decode(), rows, |layer, scores| {
        for (expert, &score) in scores.iter().enumerate() {
            let score =
                score * if pass.is_favoured(routed[layer], expert) { FAVOURED_COST } else { 1.0 };
            for &cluster in pass.clusters(routed[layer], expert) {
                if let Ok(mut heat) = heats.get_mut(cluster) {
                    heat.0 = score.into();
                }
            }
        }
    });
}
