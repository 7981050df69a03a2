//! Retain: acting on a policy's scores.

use bevy_ecs::prelude::*;

use crate::world::{Cache, NeuronCluster, Standing, Step};

/// Lets this layer's streamed clusters, used or wrongly guessed, compete for the hot segment.
pub(crate) fn retain(step: Step, clusters: Query<&NeuronCluster>, mut cache: Cache) -> Result {
    for &pair in &step.model()?.segments {
        for cluster in cache.segments.get(pair.stream)?.clusters() {
            let passed = clusters.get(cluster)?.layer == step.layer_id();
            if let Some(standing) = cache.clusters.get_mut(cluster)?.0.standing_mut()
                && (passed || *standing != Standing::Ahead)
            {
                *standing = Standing::Ranked;
            }
        }
        cache.rank(pair)?;
    }
    Ok(())
}
