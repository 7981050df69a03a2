//! Sparse compute: the streamed clusters, each as soon as it is in memory.

use bevy_ecs::prelude::*;
use ganglion_trace::{span, stall};

use crate::{
    cache::Urgency,
    neurons::Gleaner,
    world::{Dense, FeedForward, Reader, Sparse, Style, Victims, Weights, XpuQueue},
};

/// How many guesses may be left waiting for the device when a layer ends. A policy that guesses
/// faster than flash reads is held back here.
const MOST_BACKLOG: usize = 128;

/// Computes the hits that were placed on the sparse queue.
pub(crate) fn compute_hits(
    ffn: FeedForward,
    mut queue: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
) -> Result {
    ffn.drain(&mut queue, Style::Sparse)
}

/// Computes the awaited clusters as they land, and starts the reads that were waiting for their
/// slots. While none has landed, it takes tiles from the other queues.
pub(crate) fn compute_arrivals(
    ffn: FeedForward,
    mut queue: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
    mut reader: Reader,
    mut gleaner: Gleaner,
) -> Result {
    if reader.awaited.clusters.is_empty() && reader.backlog().len() == 0 {
        return Ok(());
    }
    let _span = span!(ffn.compute.recorder, "arrivals", layer = ffn.step.layer_id().0);
    let bundles = ffn.step.layer()?.bundles.as_ref();
    loop {
        reader.poll()?;
        if ffn.fault.is_raised() {
            // What is still in flight may fail too, and is no fault of the next request's.
            reader.awaited.clusters.clear();
            while reader.wait()? {}
            return Ok(());
        }
        if reader.awaited.clusters.is_empty() {
            return reader.catch_up(MOST_BACKLOG);
        }
        // While reads wait for slots, free some before the device runs out of work.
        let mut room = if reader.start()? {
            usize::MAX
        } else {
            reader.in_flight()?.max(ffn.compute.pool.threads())
        };
        let (Reader { awaited, weights, .. }, mut damaged) = (&mut reader, None);
        awaited.clusters.retain(|&cluster| {
            if room > 0
                && let Ok((mut weights, mut place)) = weights.get_mut(cluster)
                && let Weights::Ready(slot, read) = &mut *weights
            {
                if gleaner.glean(bundles, place.shape, slot.bytes()) {
                    queue.push(place.shape, slot, read);
                } else {
                    weights.discard();
                    (damaged, place.verified) = (Some(place.shape), false);
                }
                room -= 1;
                return false;
            }
            true
        });
        if let Some(cluster) = damaged {
            let error = reader.queue()?.damage_at(cluster.extent.offset);
            ffn.fault.raise_for(Victims::Expert(cluster.expert), error);
        } else if queue.is_empty() {
            wait_for_a_read(&ffn, &mut reader)?;
        }
        ffn.drain(&mut queue, Style::Sparse)?;
    }
}

/// A read takes long enough that spinning gains nothing, and the cores may be wanted to serve it.
fn wait_for_a_read(ffn: &FeedForward, reader: &mut Reader) -> Result {
    let cause = match reader.weights.get(reader.awaited.clusters[0])?.0 {
        Weights::Reading(Urgency::Demand) => "demand read",
        Weights::Reading(Urgency::Prefetch) => "late prefetch",
        _ => "free slot",
    };
    while ffn.compute.pool.help() {
        if reader.poll()? {
            return Ok(());
        }
    }
    let _stall = stall!(ffn.compute.recorder, cause, layer = ffn.step.layer_id().0);
    let landed = ffn.compute.pool.stall(|| reader.wait())?.then_some(());
    Ok(landed.ok_or("a cluster is awaited, but nothing is being read")?)
}
