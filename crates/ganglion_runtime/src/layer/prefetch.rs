//! Prefetch: acting on a policy's guesses about later layers.

use bevy_ecs::prelude::*;

use crate::{
    Guesses,
    cache::{Cache, Urgency},
};

/// Queues the guesses behind the demands, until one finds no room in its stream segment.
pub(crate) fn prefetch(mut guesses: ResMut<Guesses>, mut cache: Cache) -> Result {
    let deferred = std::mem::take(&mut guesses.deferred);
    for guess in guesses.clusters.drain(..) {
        if !cache.admit(guess, Urgency::Prefetch, deferred)? {
            break;
        }
    }
    Ok(())
}
