//! The default eviction policy for single neurons: CLOCK, which approximates LRU at the cost of one write per
//! hit. Each hit lets a neuron survive one more sweep of the hand.

use bevy_app::App;
use bevy_ecs::prelude::*;

use crate::{NeuronCache, PolicyApp, Stage};

/// The maximum number of sweeps that hits can let a neuron survive.
const MAX_CREDIT: f32 = 3.0;

pub(super) fn plugin(app: &mut App) {
    app.replace(Stage::NeuronRetention, evict_by_clock);
}

fn evict_by_clock(mut neurons: Single<&mut NeuronCache>, mut hand: Local<usize>) {
    neurons.update_hits(|credit| MAX_CREDIT.min(credit + 1.0));
    while neurons.shortfall() > 0 {
        *hand = (*hand + 1) % neurons.slots();
        match neurons.heat(*hand) {
            _ if neurons.idle(*hand) == 0 => {}
            credit @ 1.0.. => neurons.set_heat(*hand, credit.min(MAX_CREDIT) - 1.0),
            _ => _ = neurons.evict(*hand),
        }
    }
}
