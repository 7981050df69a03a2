//! Merge: where the branches meet.

use bevy_ecs::prelude::*;

use crate::{
    Error,
    world::{Awaited, BAND_ROWS, Compute, Fault, Residual, Step, Sums, XpuQueue, layer_span},
};

/// Adds the sum of the clusters' outputs to the residual stream. A sum that lacks any of them, as
/// it could once systems have been removed or skipped, fails the step.
pub(crate) fn merge(
    step: Step,
    compute: Res<Compute>,
    fault: Res<Fault>,
    mut queues: Query<&mut XpuQueue>,
    mut awaited: ResMut<Awaited>,
    sums: ResMut<Sums>,
    mut residual: ResMut<Residual>,
) -> Result {
    let _span = layer_span!(compute, "merge", step);
    let mut whole =
        std::mem::take(&mut awaited.dispatched) & (awaited.clusters.drain(..).len() == 0);
    queues.iter_mut().for_each(|mut queue| whole &= queue.clear() == 0);
    if !whole {
        fault.raise(Error::Policy("some of a layer's clusters were never computed".into()));
    }
    let (architecture, sums) = (&step.model()?.architecture, &*sums);
    let bands = residual
        .0
        .rows_mut(step.batch.rows(), architecture.hidden)
        .chunks_mut(BAND_ROWS * architecture.hidden);
    compute.pool.for_each(bands.enumerate(), |(band, rows)| {
        sums.drain(compute.kernels, band, architecture.residual_scale, rows);
    });
    Ok(())
}
