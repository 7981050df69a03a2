//! Embed: from tokens and positions to the first layer's input.

use std::f32::consts::FRAC_1_SQRT_2;

use bevy_ecs::prelude::*;
use ganglion_trace::{Phase, span};

use crate::{
    Counters,
    world::{
        Beside, Compute, EmbeddingTable, Fault, FlashQueue, Heads, LayerTable, Residual, Settings,
        Step, Victims,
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
    let rows = residual.0.rows_mut(step.batch.rows(), hidden).chunks_mut(hidden);
    for (at, (origin, row)) in step.batch.rows.iter().zip(rows).enumerate() {
        let token = origin.token.ok_or("a row has no token")? as usize;
        let found = match table.as_deref_mut() {
            None => Ok((step.matrix(model.output)?, token)),
            Some(table) => table.find(token..token + 1, queue, &mut counters),
        };
        match found {
            Ok((matrix, index)) => kernels.matrix_row(matrix, index, row),
            Err(error) => fault.raise_for(Victims::Row(at), error),
        }
        row.iter_mut().for_each(|value| *value *= model.architecture.embedding_scale);
    }
    Ok(())
}

/// Gives each row an embedding for every layer, in a model that has those.
pub(crate) fn embed_layers(
    step: Step,
    compute: Res<Compute>,
    fault: Res<Fault>,
    residual: Res<Residual>,
    mut models: Query<(&FlashQueue, &mut Counters, &mut LayerTable)>,
    beside: ResMut<Beside>,
) -> Result {
    let Ok((queue, mut counters, table)) = models.get_mut(step.batch.model) else { return Ok(()) };
    let _span = span!(compute.recorder, "embed layers", rows = step.batch.rows());
    let (LayerTable { table, projection, norm }, architecture) =
        (table.into_inner(), &step.model()?.architecture);
    let (rows, hidden, layers) =
        (step.batch.rows(), architecture.hidden, architecture.layers.len());
    let (Beside { input, ups, embeddings, .. }, width) = (beside.into_inner(), norm.len());

    compute.round_all(residual.0.rows(rows, hidden), hidden, input);
    let out = embeddings.grid(rows, layers * width);
    compute.multiply([(step.matrix(*projection)?, input.inputs(rows, hidden), out)]);

    let (embeddings, own) = (embeddings.rows_mut(rows, layers * width), ups.rows_mut(1, width));
    let rows = step.batch.rows.iter().zip(embeddings.chunks_mut(layers * width));
    for (at, (origin, row)) in rows.enumerate() {
        // Dividing by the root of `hidden` before the norm comes to the same as this epsilon.
        compute.renormalize(row, norm, architecture.norm_eps * hidden as f32);
        let first = origin.token.ok_or("a row has no token")? as usize * layers;
        match table.find(first..first + layers, queue, &mut counters) {
            Ok((matrix, first)) => {
                for (index, embedding) in (first..).zip(row.chunks_mut(width)) {
                    compute.kernels.matrix_row(matrix, index, own);
                    compute.kernels.add_scaled(embedding, own, (width as f32).sqrt());
                }
            }
            Err(error) => fault.raise_for(Victims::Row(at), error),
        }
        row.iter_mut().for_each(|value| *value *= FRAC_1_SQRT_2);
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
        positions.zip(heads.rotations.rows_mut(step.batch.rows(), stride).chunks_mut(stride.max(1)))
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
