//! Sparse compute: the streamed clusters, each as soon as it is in memory.

use bevy_ecs::prelude::*;

use crate::{
    executor::Patience,
    world::{Awaited, Dense, FeedForward, Guesses, NeuronCluster, Reader, Sparse, XpuQueue},
};

/// Computes the clusters that were in the stream segment already.
pub(crate) fn compute_hits(
    ffn: FeedForward,
    mut queue: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
) -> Result {
    ffn.drain(&mut queue, "sparse compute: hits")
}

/// Computes the awaited clusters as they land, and starts the reads that were waiting for their
/// slots. While none has landed, it takes tiles from the other queues.
pub(crate) fn compute_arrivals(
    ffn: FeedForward,
    clusters: Query<&NeuronCluster>,
    mut queue: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
    mut reader: Reader,
    mut awaited: ResMut<Awaited>,
    mut guesses: ResMut<Guesses>,
) -> Result {
    if awaited.0.is_empty() && guesses.0.is_empty() {
        return Ok(());
    }
    let _span = ffn.compute.recorder.span("sparse compute", ffn.step.args());
    loop {
        // Leased first, so that the reads below cannot take their slots.
        awaited.0.retain(|&cluster| {
            let slot =
                reader.cache.clusters.get(cluster).ok().and_then(|(residency, _)| residency.slot());
            slot.zip(clusters.get(cluster).ok())
                .map(|(slot, cluster)| queue.push(cluster.shape, slot))
                .is_none()
        });
        let arrived = !queue.is_empty();
        if !ffn.fault.is_raised() {
            reader.fetch(&awaited.0, &mut guesses.0)?;
        }
        ffn.drain(&mut queue, "sparse compute: arrivals")?;
        if arrived {
            reader.poll()?;
        } else if awaited.0.is_empty() || ffn.fault.is_raised() {
            return Ok(());
        } else {
            wait_for_a_read(&ffn, &mut reader)?;
        }
    }
}

fn wait_for_a_read(ffn: &FeedForward, reader: &mut Reader) -> Result {
    let mut patience = Patience::default();
    while !reader.poll()? {
        if ffn.compute.pool.help() {
            patience = Patience::default();
        } else if !patience.wait() {
            return if reader.wait()? {
                Ok(())
            } else {
                Err("a cluster is awaited, but nothing is being read".into())
            };
        }
    }
    Ok(())
}
