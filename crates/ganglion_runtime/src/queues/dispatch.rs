//! Dispatch and fetch: the clusters that are in memory go to the CPU, and the reads of the rest start.

use bevy_ecs::prelude::*;
use ganglion_model::ClusterLayout;
use ganglion_trace::{ClusterUse, span};

use super::{Awaited, DenseWork, SparseWork, Work};
use crate::{
    executor::Streaming,
    step::{Batch, Tracer},
    usage::Counters,
    weights::{
        ClusterTensors, Io, Needs, NeuronCluster, Place, Placement, Residency, Slots, Transfers,
        WeightGroup,
    },
};

/// Gives each hit to the work of its [`Placement`], and awaits the rest.
///
/// A cluster whose slot a pending read needs is awaited too. Then only the system that starts that read can
/// hold the slot, so no order of the systems can deadlock. All clusters of an expert that is split by matrix
/// are also awaited, since its strips cannot wait for another system.
pub(super) fn dispatch(
    needs: Needs,
    streaming: Res<Streaming>,
    tracer: Res<Tracer>,
    clusters: Query<(
        &WeightGroup,
        &ClusterTensors,
        Option<(&NeuronCluster, &Residency, &Placement)>,
    )>,
    mut segments: Query<&mut Slots>,
    mut models: Query<(&mut Transfers, &mut Counters)>,
    cpu: Single<(&mut DenseWork, &mut SparseWork, &mut Awaited)>,
) -> Result {
    let (mut transfers, mut counters) = models.get_mut(needs.batch.model)?;
    let (mut dense, mut sparse, mut awaited) = cpu.into_inner();
    transfers.iter_mut().for_each(|transfer| transfer.deferred = false);
    for entity in needs.clusters() {
        // A draft model's clusters are outside the cache.
        let (group, &ClusterTensors(shape), cached) = clusters.get(entity)?;
        let (list, stays) = match cached {
            Some((_, residency, placement)) if streaming.0 => (
                if *placement == Placement::Sparse { &mut sparse.work } else { &mut dense.work },
                residency.place == Place::Hot
                    && shape.layout.split_width().is_none()
                    && !transfers.awaits_slot_of(entity),
            ),
            // With everything in memory there was no lookup.
            Some((cluster, ..)) => {
                (counters.lookups, counters.hits) = (counters.lookups + 1, counters.hits + 1);
                tracer.0.cluster_use(cluster.layer(), cluster.index, ClusterUse::Hit);
                (&mut dense.work, true)
            }
            None => (&mut dense.work, true),
        };
        let weights = &mut segments.get_mut(group.segment)?.into_inner().0[group.index];
        match stays.then(|| Work::new(shape, weights)).flatten() {
            Some(work) => list.clusters.push(work),
            None => awaited.clusters.push(entity),
        }
        // Bundles are counted as they are needed.
        counters.weight_bytes +=
            if shape.layout == ClusterLayout::Bundles { 0 } else { shape.extent.len };
    }
    awaited.dispatched = true;
    Ok(())
}

/// Submits as many reads as there are slots for, and waits for none.
pub(super) fn fetch(
    batch: Res<Batch>,
    tracer: Res<Tracer>,
    awaited: Single<&Awaited>,
    mut io: Io,
) -> Result {
    let mut reader = io.of(batch.model)?;
    if reader.transfers.is_empty() && awaited.clusters.is_empty() {
        return Ok(());
    }
    let _span = span!(tracer.0, "fetch", clusters = reader.transfers.len());
    reader.start(&awaited.clusters).map(drop)
}
