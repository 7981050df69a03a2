//! Retain: acting on a policy's scores.

use bevy_ecs::prelude::*;

use crate::{
    Misses,
    cache::{Cache, Urgency},
};

/// Gives each miss the slot of the coldest cluster that can be spared.
pub(crate) fn retain(misses: Res<Misses>, mut cache: Cache) -> Result {
    misses.iter().try_for_each(|&miss| cache.admit(miss, Urgency::Demand, false).map(drop))
}
