//! The CPU's systems: computing hits while reads are in flight, and each miss as soon as its read completes.

use bevy_ecs::prelude::*;
use ganglion_trace::span;

use super::{
    Accumulators, Awaited, DenseWork, FeedForward, LayerInputs, SparseWork, Work,
    feed_forward::Style, neurons::keep_needed,
};
use crate::{
    step::{Batch, FailedRows},
    weights::{ClusterTensors, Io, NeuronCache, Reader, Urgency, Weights, neurons::ColdSlots},
};

/// How many prefetches may be left waiting for the device when a layer ends. A policy that asks for
/// them faster than flash reads is held back here.
const MAX_BACKLOG: usize = 128;

/// Computes the hits, which need nothing from flash.
pub(crate) fn compute_hot(
    inputs: LayerInputs,
    out: Accumulators,
    mut dense: Single<&mut DenseWork>,
) -> Result {
    FeedForward::new(&inputs, &out)?.drain(&mut dense.work, Style::Dense);
    Ok(())
}

/// Computes the hits that a policy has placed with the arrivals.
pub(crate) fn compute_hits(
    inputs: LayerInputs,
    out: Accumulators,
    mut sparse: Single<&mut SparseWork>,
) -> Result {
    FeedForward::new(&inputs, &out)?.drain(&mut sparse.work, Style::Sparse);
    Ok(())
}

/// Computes the awaited clusters as they land, and starts the reads that were waiting for their
/// slots. While none has landed, it takes tiles from the other systems.
pub(crate) fn compute_arrivals(
    inputs: LayerInputs,
    out: Accumulators,
    clusters: Query<&ClusterTensors>,
    cpu: Single<(&mut SparseWork, &mut Awaited)>,
    mut cold: Option<Single<(&mut NeuronCache, &mut ColdSlots)>>,
    mut io: Io,
) -> Result {
    let (ffn, (mut sparse, awaited)) = (FeedForward::new(&inputs, &out)?, cpu.into_inner());
    let (mut reader, awaited) = (io.of(ffn.batch.model)?, &mut awaited.into_inner().clusters);
    if awaited.is_empty() && reader.transfers.is_empty() {
        return Ok(());
    }
    let _span = span!(ffn.compute.recorder, "arrivals", layer = ffn.batch.layer);
    loop {
        reader.poll()?;
        if let Some((cluster, error)) = reader.take_failure(awaited) {
            // A GPU that routes for itself does not tell which rows needed it.
            let expert =
                Some(clusters.get(cluster)?.0.expert).filter(|_| !ffn.batch.on_gpu().router);
            ffn.fault.raise_for(expert.map_or(FailedRows::All, FailedRows::Expert), error);
        }
        if ffn.fault.is_raised() {
            awaited.clear();
            return Ok(());
        }
        if awaited.is_empty() {
            return reader.catch_up(MAX_BACKLOG);
        }
        // While reads wait for slots, free some before the device runs out of work.
        let most = match reader.start(awaited)? {
            true => usize::MAX,
            false => reader.queue.flash.in_flight().max(ffn.compute.pool.threads()),
        };
        reader.lay_out(awaited, most)?;
        let (landed, mut index) = (&mut sparse.work.clusters, 0);
        // An expert's strips follow its other clusters in the list, and wait for those.
        let mut unfinished = None;
        while let Some(&cluster) = awaited.get(index).filter(|_| landed.len() < most) {
            let (shape, weights) = (&clusters.get(cluster)?.0, reader.weights(cluster)?);
            let must_wait = shape.layout.is_strip() && unfinished == Some(shape.expert);
            let Some(work) = (!must_wait).then(|| Work::new(*shape, weights)).flatten() else {
                unfinished = if shape.layout.is_strip() { unfinished } else { Some(shape.expert) };
                index += 1;
                continue;
            };
            awaited.remove(index);
            let victims = FailedRows::Expert(work.shape.expert);
            match cold
                .as_deref_mut()
                .map_or(Ok(true), |(cache, slots)| keep_needed(&work, cache, slots))
            {
                Ok(true) => landed.push(work),
                Ok(false) => ffn.fault.raise_for(victims, reader.discard(cluster)?),
                Err(error) => ffn.fault.raise(error),
            }
        }
        if landed.is_empty() && !ffn.fault.is_raised() {
            wait_for_a_read(&ffn, awaited[0], &mut reader)?;
        }
        ffn.drain(&mut sparse.work, Style::Sparse);
    }
}

fn wait_for_a_read(ffn: &FeedForward, first: Entity, reader: &mut Reader) -> Result {
    if reader.lay_out_oldest()? {
        return Ok(());
    }
    let cause = match reader.weights(first)? {
        Weights::Reading(Urgency::Demand) => "demand read",
        Weights::Reading(Urgency::Prefetch) => "late prefetch",
        _ => "free slot",
    };
    while ffn.compute.pool.help() {
        if reader.poll()? {
            return Ok(());
        }
    }
    reader.stall(cause, ffn.batch.layer)
}

/// Waits for this layer's clusters, as far as there are slots for them.
pub(crate) fn wait_for_clusters(
    batch: Res<Batch>,
    awaited: Single<&Awaited>,
    mut io: If<Io>,
) -> Result {
    let mut reader = io.of(batch.model)?;
    for &cluster in &awaited.clusters {
        while matches!(reader.weights(cluster)?, Weights::Reading(_)) {
            reader.stall("demand read", batch.layer)?;
        }
    }
    Ok(())
}
