//! Embed: from tokens and positions to the first layer's input.

use std::f32::consts::FRAC_1_SQRT_2;

use bevy_ecs::prelude::*;
use ganglion_kernels::Matrix;
use ganglion_model::Rope;
use ganglion_trace::{Phase, span};

use super::attention::rotation_width;
use crate::{
    compute::{Compute, SlicedMatrix},
    step::{Batch, FailedRows, Fault, Heads, Residual, Run, SharedExpert},
    weights::{Io, LayerEmbedding, Models, Step, Table, fixed::FixedReads},
};

/// Starts each row of the residual stream as its token's embedding.
pub(super) fn embed(
    step: Step,
    compute: Res<Compute>,
    (fault, ids): (Res<Fault>, Res<Models>),
    tables: Query<&Table>,
    mut io: Io,
    mut residual: ResMut<Residual>,
) -> Result {
    let phase = if step.batch.is_decode { Phase::Decode } else { Phase::Prefill };
    compute.recorder.step(phase, step.batch.rows());
    let _span = span!(compute.recorder, "embed", rows = step.batch.rows());
    // A head reads the embeddings of the model that it drafts for.
    let owner = if step.batch.is_head { ids.main } else { step.batch.model };
    let ((model, fixed), mut reader) = (step.model_of(owner)?, io.of(owner)?);
    let (table, hidden) = (tables.get(model.embedding)?, model.architecture.hidden);
    let rows = residual.0.rows_mut(step.batch.rows(), hidden).chunks_mut(hidden);
    for (at, (origin, row)) in step.batch.rows.iter().zip(rows).enumerate() {
        let token = origin.token.ok_or("a row has no token")? as usize;
        let copy = |matrix: Matrix, index| compute.kernels.matrix_row(matrix, index, row);
        let found =
            table.with_rows((model.embedding, fixed), token..token + 1, &mut reader, copy)?;
        found.unwrap_or_else(|error| fault.raise_for(FailedRows::Row(at), error));
        row.iter_mut().for_each(|value| *value *= model.architecture.embedding_scale);
    }
    Ok(())
}

/// Gives each row an embedding for every layer, in a model that has those.
pub(super) fn embed_layers(
    batch: Res<Batch>,
    compute: Res<Compute>,
    residual: Res<Residual>,
    tables: Query<&Table>,
    mut reads: FixedReads,
    shared: ResMut<SharedExpert>,
) -> Result {
    if reads.models.get(batch.model)?.layer_embedding.is_none() || !reads.wait(batch.model, 0)? {
        return Ok(());
    }
    let _span = span!(compute.recorder, "embed layers", rows = batch.rows());
    let (model, mut reader) = (reads.models.get(batch.model)?, reads.io.of(batch.model)?);
    let Some(LayerEmbedding { table, projection, norm }) = &model.layer_embedding else {
        return Ok(());
    };
    let (rows, hidden, layers) = (batch.rows(), model.architecture.hidden, model.layers.len());
    let (SharedExpert { input, ups, embeddings, .. }, width) = (shared.into_inner(), norm.len());

    compute.round_all(residual.0.rows(rows, hidden), hidden, input);
    let projection = SlicedMatrix::new(projection, &reads.segments.get(model.fixed)?.leases);
    compute.multiply([(
        projection,
        input.inputs(rows, hidden),
        embeddings.grid(rows, layers * width),
    )]);

    let (embeddings, own) = (embeddings.rows_mut(rows, layers * width), ups.rows_mut(1, width));
    for (at, (origin, row)) in
        batch.rows.iter().zip(embeddings.chunks_mut(layers * width)).enumerate()
    {
        // Scaling epsilon like this is equivalent to dividing by the square root of `hidden` before the norm.
        compute.renormalize(row, norm, model.architecture.norm_eps * hidden as f32);
        let first = origin.token.ok_or("a row has no token")? as usize * layers;
        let add = |matrix: Matrix, first| {
            for (index, embedding) in (first..).zip(row.chunks_mut(width)) {
                compute.kernels.matrix_row(matrix, index, own);
                compute.kernels.add_scaled(embedding, own, (width as f32).sqrt());
            }
        };
        let found = tables.get(*table)?.with_rows(
            (*table, &[]),
            first..first + layers,
            &mut reader,
            add,
        )?;
        found.unwrap_or_else(|error| reads.fault.raise_for(FailedRows::Row(at), error));
        row.iter_mut().for_each(|value| *value *= FRAC_1_SQRT_2);
    }
    Ok(())
}

/// Finds each row's sines and cosines, once for all the layers.
pub(crate) fn find_rotations(
    step: Step,
    compute: Res<Compute>,
    mut heads: ResMut<Heads>,
) -> Result {
    let _span = span!(compute.recorder, "rotations");
    let stride = rotation_width(&step.model()?.architecture.ropes);
    let positions = step.batch.runs.iter().flat_map(Run::positions);
    for (position, mut row) in
        positions.zip(heads.rotations.rows_mut(step.batch.rows(), stride).chunks_mut(stride.max(1)))
    {
        for rope in &step.model()?.architecture.ropes {
            let own;
            (own, row) = row.split_at_mut(2 * rope.frequencies.len());
            find_rotation(rope, position, own);
        }
    }
    Ok(())
}

/// Sets `rotation` to a `rope`'s cosines at a `position`, and then its sines.
pub(super) fn find_rotation(rope: &Rope, position: usize, rotation: &mut [f32]) {
    let (cosines, sines) = rotation.split_at_mut(rope.frequencies.len());
    for ((frequency, cosine), sine) in rope.frequencies.iter().zip(cosines).zip(sines) {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        (*cosine, *sine) = (cos * rope.magnitude, sin * rope.magnitude);
    }
}
