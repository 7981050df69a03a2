//! Dispatch: handing the clusters that are in memory to the queues.

use bevy_ecs::prelude::*;
use ganglion_model::ClusterLayout;
use ganglion_trace::ClusterUse;

use crate::{
    Counters, NeuronCluster, Placement,
    cache::{Place, Residency, Transfers},
    executor::Streaming,
    world::{Awaited, Dense, FlashExtent, Needs, Sparse, Tracer, Weights, XpuQueue},
};

/// Puts each hit on the queue of its [`Placement`], and awaits the rest.
///
/// A cluster whose slot some read is waiting for is awaited too. Only the system that starts that
/// read can then hold it up, so no order of the systems leads to a deadlock.
pub(crate) fn dispatch(
    needs: Needs,
    streaming: Res<Streaming>,
    tracer: Res<Tracer>,
    mut weights: Query<(&FlashExtent, &mut Weights)>,
    books: Query<(&NeuronCluster, &Residency, &Placement)>,
    mut counters: Query<&mut Counters>,
    mut dense: Single<&mut XpuQueue, With<Dense>>,
    mut sparse: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
    mut awaited: ResMut<Awaited>,
    mut transfers: ResMut<Transfers>,
) -> Result {
    let counters = &mut *counters.get_mut(needs.batch.model)?;
    transfers.0.iter_mut().for_each(|transfer| transfer.deferred = false);
    for cluster in needs.clusters() {
        let (&FlashExtent { shape, .. }, mut weights) = weights.get_mut(cluster)?;
        // A draft model's clusters are outside the cache.
        let books = books.get(cluster).ok();
        let place = books.map_or(Place::Hot, |(_, residency, _)| residency.place);
        let stays = !streaming.0 || place == Place::Hot && !transfers.awaits_slot_of(cluster);
        match (&mut *weights, books) {
            (Weights::Ready(slot, read), Some((.., Placement::Sparse))) if stays && streaming.0 => {
                sparse.push(shape, slot, read);
            }
            (Weights::Ready(slot, read), _) if stays => dense.push(shape, slot, read),
            _ => awaited.clusters.push(cluster),
        }
        // Bundles are counted as they are needed.
        counters.weight_bytes +=
            if shape.layout == ClusterLayout::Panels { shape.extent.len } else { 0 };
        // With everything in memory there was no lookup.
        if let Some((cluster, ..)) = books.filter(|_| !streaming.0) {
            (counters.lookups, counters.hits) = (counters.lookups + 1, counters.hits + 1);
            tracer.0.cluster_use(cluster.layer(), cluster.index, ClusterUse::Hit);
        }
    }
    awaited.dispatched = true;
    Ok(())
}
