//! Sparse compute: the streamed clusters, each as soon as it is in memory.

use bevy_ecs::prelude::*;

use crate::{
    executor::Patience,
    world::{
        Awaited, Dense, FeedForward, Guesses, NeuronCluster, Reader, Residency, Sparse, Standing,
        XpuQueue,
    },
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
    if awaited.0.is_empty() && guesses.clusters.is_empty() {
        return Ok(());
    }
    let _span = ffn.compute.recorder.span("sparse compute", ffn.step.args());
    loop {
        reader.poll()?;
        let unhindered = ffn.fault.is_raised() || reader.fetch(&awaited.0, &mut guesses)?;
        if ffn.fault.is_raised() {
            // What is still in flight may fail too, and is no fault of the next request's.
            while reader.wait()? {}
            return Ok(());
        }
        if awaited.0.is_empty() {
            return Ok(());
        }
        // While reads wait for slots, free some before the device runs out of work.
        let mut room = if unhindered {
            usize::MAX
        } else {
            reader.in_flight()?.max(ffn.compute.pool.threads())
        };
        awaited.0.retain(|&cluster| {
            if room > 0
                && let Ok((mut residency, _)) = reader.cache.clusters.get_mut(cluster)
                && let Residency::Streamed(slot, standing) = &mut *residency
                && let Ok(cluster) = clusters.get(cluster)
            {
                queue.push(cluster.shape, slot);
                (*standing, room) = (Standing::Used, room - 1);
                return false;
            }
            true
        });
        if queue.is_empty() {
            wait_for_a_read(&ffn, &mut reader)?;
        }
        ffn.drain(&mut queue, "sparse compute: arrivals")?;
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
