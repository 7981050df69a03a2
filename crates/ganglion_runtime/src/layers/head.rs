//! MTP (multi-token prediction) heads, which draft tokens. [`DraftHead`] has the equations.
//!
//! A model's own head is its last layer. In the model's steps it only fills its part of the KV cache, where
//! each position is computed from its token's embedding and the previous position's final state. So that part
//! is shared, truncated and saved with the rest. The head drafts in its own steps, as an assistant does.

use std::mem;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::GridMut;
use ganglion_model::{DraftHead, Part};

use crate::{
    compute::{BAND_ROWS, Buffer, Compute},
    kv::KvCache,
    step::{FinalState, HeadInputs, Heads, Normed, Residual, Streams},
    weights::{Model, Models, Step, layer_span},
};

/// Keeps the rows' embeddings, before the layers write over them.
pub(super) fn keep_embeddings(
    step: Step,
    ids: Res<Models>,
    residual: Res<Residual>,
    mut head: ResMut<HeadInputs>,
) -> Result {
    if ids.head == Some(step.batch.model) {
        let (rows, width) = (step.batch.rows(), step.model_of(ids.main)?.0.architecture.hidden);
        head.embeddings.values.rows_mut(rows, width).copy_from_slice(residual.0.rows(rows, width));
    }
    Ok(())
}

/// The residual, in whichever form the model has it.
#[derive(SystemParam)]
pub(crate) struct Outputs<'w> {
    residual: ResMut<'w, Residual>,
    streams: ResMut<'w, Streams>,
}

impl Outputs<'_> {
    /// Sets `out` to what a head reads of a `row`: all its streams, or else the one through a `norm`.
    fn final_state(
        &self,
        compute: &Compute,
        (model, norm): (&Model, &[f32]),
        row: usize,
        out: &mut [f32],
    ) {
        let source = if model.architecture.streams.is_some() {
            &self.streams.values
        } else {
            &self.residual.0
        };
        out.copy_from_slice(source.row(row, out.len()));
        compute.renormalize(out, norm, model.architecture.norm_eps);
    }

    fn swap(&mut self, head: &mut HeadInputs) {
        mem::swap(&mut self.residual.0, &mut head.residual);
        mem::swap(&mut self.streams.values, &mut head.streams);
    }
}

/// Makes a head's input, before its first layer.
pub(super) fn enter_head(
    step: Step,
    compute: Res<Compute>,
    states: Query<&FinalState>,
    head: ResMut<HeadInputs>,
    mut heads: ResMut<Heads>,
    mut outputs: Outputs,
) -> Result {
    let (model, layer, batch, head) =
        (step.model()?, step.layer()?, &*step.batch, head.into_inner());
    let (architecture, rows) = (&model.architecture, batch.rows());
    let (width, is_split) = match architecture.draft_head {
        Some(DraftHead::LastLayer { is_split }) if batch.layer == architecture.depth() => {
            (architecture.hidden, is_split)
        }
        Some(DraftHead::Assistant { width }) if batch.layer == 0 => (width, false),
        _ => return Ok(()),
    };
    let _span = layer_span!(compute, "head", step);
    let (hidden, count, epsilon) = (
        architecture.hidden,
        architecture.residual_width() / architecture.hidden,
        architecture.norm_eps,
    );
    let cols = if is_split { width } else { 2 * width };

    // Each stream of each row gets the embedding, and then its part of the earlier state.
    let embeddings = head.embeddings.values.rows_mut(rows, width);
    compute.renormalize(embeddings, layer.vector(Part::HeadEmbeddingNorm), epsilon);
    let mut joined = head.joined.values.rows_mut(rows * count, cols).chunks_mut(count * cols);
    for run in &batch.runs {
        let kept =
            states.get(run.sequence).ok().filter(|it| batch.is_head || it.len == run.position);
        let kept = kept.map(|it| if batch.is_head { &it.drafted } else { &it.values });
        for (row, joined) in run.rows.clone().zip(&mut joined) {
            let state = &mut joined[..count * width];
            match kept.filter(|it| it.len() == state.len()) {
                _ if row > run.rows.start => {
                    outputs.final_state(&compute, (model, &model.final_norm), row - 1, state);
                }
                Some(kept) => state.copy_from_slice(kept),
                // The first position has no previous state, and a reused prefix has not kept its last one.
                None => state.fill(0.0),
            }
            if let norm @ [_, ..] = layer.vector(Part::HeadStateNorm) {
                compute.renormalize_groups(state, width, norm, epsilon);
            }
            for stream in (0..count).rev().filter(|_| !is_split) {
                joined.copy_within(stream * width..(stream + 1) * width, stream * cols + width);
                joined[stream * cols..][..width]
                    .copy_from_slice(&embeddings[row * width..][..width]);
            }
        }
    }
    compute.pool.for_each(head.joined.bands(rows * count, cols, BAND_ROWS), |(values, blocks)| {
        compute.round(values, cols, blocks);
    });

    if !batch.is_head {
        outputs.swap(head);
    }
    let target: &mut Buffer<f32> = if architecture.streams.is_some() {
        outputs.residual.0.rows_mut(rows, hidden).fill(0.0);
        &mut outputs.streams.values
    } else {
        &mut outputs.residual.0
    };
    let matrix =
        step.weight(if is_split { Part::HeadStateProjection } else { Part::HeadProjection })?;
    compute.multiply([(
        matrix,
        head.joined.inputs(rows * count, cols),
        target.grid(rows * count, hidden),
    )]);
    if is_split {
        head.embeddings
            .bands(rows, width, rows)
            .for_each(|(values, blocks)| compute.round(values, width, blocks));
        let matrix = step.weight(Part::HeadEmbeddingProjection)?;
        compute.multiply([(
            matrix,
            head.embeddings.inputs(rows, width),
            heads.output.grid(rows, hidden),
        )]);
        for (index, stream) in target.rows_mut(rows * count, hidden).chunks_mut(hidden).enumerate()
        {
            compute.kernels.add_scaled(stream, heads.output.row(index / count, hidden), 1.0);
        }
    }
    Ok(())
}

/// Gives the model its own residual back, once the head has filled its cache.
pub(super) fn leave_head(step: Step, mut head: ResMut<HeadInputs>, mut outputs: Outputs) -> Result {
    if step.only_caches()? {
        outputs.swap(&mut head);
    }
    Ok(())
}

/// After a head's step, keeps its own final states for the next draft tokens.
pub(super) fn keep_drafted_states(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    outputs: Outputs,
    mut states: Query<&mut FinalState>,
) -> Result {
    let (model, layer) = (step.model()?, step.layer()?);
    for run in step.batch.runs.iter().filter(|_| step.batch.is_head) {
        let (state, row) =
            (&mut states.get_mut(run.sequence)?.into_inner().drafted, run.rows.start);
        if layer.has(Part::HeadOutput) {
            let inputs = normed.0.inputs(row + 1, model.architecture.hidden).starting_at(row);
            let cols = state.len();
            compute.multiply([(step.weight(Part::HeadOutput)?, inputs, GridMut::new(state, cols))]);
        } else {
            outputs.final_state(&compute, (model, layer.vector(Part::HeadNorm)), row, state);
        }
    }
    Ok(())
}

/// After the model's step, keeps each sequence's state at its last accepted position.
pub(crate) fn keep_final_states(
    step: Step,
    compute: Res<Compute>,
    outputs: Outputs,
    mut states: Query<(&KvCache, &mut FinalState)>,
) -> Result {
    let model = step.model()?;
    for run in &step.batch.runs {
        if let Ok((kv, mut state)) = states.get_mut(run.sequence)
            && let Some(last) = kv.len().checked_sub(1).filter(|it| run.positions().contains(it))
        {
            state.len = kv.len();
            state.values.resize(model.architecture.residual_width(), 0.0);
            let row = run.rows.start + last - run.position;
            outputs.final_state(&compute, (model, &model.final_norm), row, &mut state.values);
        }
    }
    Ok(())
}
