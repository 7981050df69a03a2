//! Embed: from tokens and positions to the first layer's input.

use bevy_ecs::prelude::*;
use ganglion_flash::ALIGN;
use ganglion_kernels::{Matrix, PANEL_ROWS};
use ganglion_trace::{Phase, span};

use crate::{
    Counters,
    world::{
        Compute, EmbeddingTable, Fault, FlashQueue, Heads, Residual, Settings, Step, matrix,
        read_now,
    },
};

/// Starts each row of the residual stream as its token's embedding.
pub(crate) fn embed(
    step: Step,
    compute: Res<Compute>,
    fault: Res<Fault>,
    mut models: Query<(&FlashQueue, &mut Counters, Option<&mut EmbeddingTable>)>,
    mut residual: ResMut<Residual>,
) -> Result {
    let phase = if step.batch.is_decode { Phase::Decode } else { Phase::Prefill };
    compute.recorder.step(phase, step.batch.rows());
    let _span = span!(compute.recorder, "embed", rows = step.batch.rows());
    let (model, kernels) = (step.model()?, compute.kernels);
    let (queue, mut counters, mut table) = models.get_mut(step.batch.model)?;
    let hidden = model.architecture.hidden;
    for (origin, row) in step
        .batch
        .rows
        .iter()
        .zip(residual.0.rows_mut(step.batch.rows(), hidden).chunks_mut(hidden))
    {
        let token = origin.token.ok_or("a row has no token")? as usize;
        match table.as_deref_mut() {
            None => kernels.matrix_row(step.matrix(model.output)?, token, row),
            Some(EmbeddingTable { tensor, whole: Some(slot), .. }) => {
                kernels.matrix_row(matrix(*tensor, slot.bytes()), token, row);
            }
            Some(EmbeddingTable { tensor, extent, flash, panel, .. }) => {
                let size = tensor.format.panel_bytes(hidden);
                let offset = extent.offset + tensor.offset + (token / PANEL_ROWS * size) as u64;
                let before = flash.bytes_read();
                match read_now(flash, &queue.arena, (panel, size + ALIGN), (offset, size)) {
                    Ok(panel) => kernels.matrix_row(
                        Matrix::new(tensor.format, hidden, panel),
                        token % PANEL_ROWS,
                        row,
                    ),
                    Err(cause) => fault.raise(queue.read_error(cause)),
                }
                counters.flash_bytes += flash.bytes_read() - before;
            }
        }
        row.iter_mut().for_each(|value| *value *= model.architecture.embedding_scale);
    }
    Ok(())
}

/// Finds each row's sines and cosines, once for all the layers.
pub(crate) fn find_rotations(
    step: Step,
    compute: Res<Compute>,
    settings: Res<Settings>,
    mut heads: ResMut<Heads>,
) -> Result {
    let _span = span!(compute.recorder, "rotations");
    let stride = settings.plan.widths.rotations;
    let positions =
        step.batch.runs.iter().flat_map(|run| run.position..run.position + run.rows.len());
    for (position, mut row) in
        positions.zip(heads.rotations.rows_mut(step.batch.rows(), stride).chunks_mut(stride))
    {
        for rope in &step.model()?.architecture.ropes {
            let (cosines, sines);
            (cosines, row) = row.split_at_mut(rope.frequencies.len());
            (sines, row) = row.split_at_mut(rope.frequencies.len());
            for ((frequency, cosine), sine) in rope.frequencies.iter().zip(cosines).zip(sines) {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (*cosine, *sine) = (cos * rope.magnitude, sin * rope.magnitude);
            }
        }
    }
    Ok(())
}
