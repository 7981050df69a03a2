//! The default for single neurons: CLOCK, which is close to least recently used and costs a hit one
//! write. A neuron outlasts one turn of the hand for each of its hits.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{NeuronCache, PolicyApp, Stage};

/// How many turns a neuron can outlast on the strength of its hits.
const MOST_CREDIT: f32 = 3.0;

pub(super) fn plugin(app: &mut App) {
    app.replace(Stage::NeuronRetention, evict_by_clock);
}

fn evict_by_clock(mut neurons: Single<&mut NeuronCache>, mut hand: Local<usize>) {
    neurons.update_hits(|credit| MOST_CREDIT.min(credit + 1.0));
    while neurons.shortfall() > 0 {
        *hand = (*hand + 1) % neurons.slots();
        match neurons.heat(*hand) {
            _ if neurons.idle(*hand) == 0 => {}
            credit @ 1.0.. => neurons.set_heat(*hand, credit.min(MOST_CREDIT) - 1.0),
            _ => _ = neurons.evict(*hand),
        }
    }
}
