//! Lookup: which of the needed clusters the cache has.

use bevy_ecs::prelude::*;
use ganglion_trace::ClusterUse;

use crate::{
    Misses,
    cache::{Cache, Place},
    world::{Needs, Tracer},
};

pub(crate) fn look_up(
    needs: Needs,
    tracer: Res<Tracer>,
    mut cache: Cache,
    mut misses: ResMut<Misses>,
) -> Result {
    misses.0.clear();
    cache.look_up(needs.layer(), needs.clusters(), |entity, cluster, place| {
        let usage = match place {
            Place::Flash => ClusterUse::Miss,
            Place::Ahead => ClusterUse::Prefetched,
            Place::Hot | Place::Used => ClusterUse::Hit,
        };
        tracer.0.cluster_use(cluster.layer(), cluster.index, usage);
        misses.0.extend((place == Place::Flash).then_some(entity));
    })
}
