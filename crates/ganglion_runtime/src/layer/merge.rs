//! Merge: where the branches meet.

use bevy_ecs::prelude::*;

use crate::world::{BAND_ROWS, Compute, Residual, Step, Sums};

/// Adds the sum of the clusters' outputs to the residual stream.
pub(crate) fn merge(
    step: Step,
    compute: Res<Compute>,
    sums: ResMut<Sums>,
    mut residual: ResMut<Residual>,
) -> Result {
    let _span = compute.recorder.span("merge", step.args());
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
