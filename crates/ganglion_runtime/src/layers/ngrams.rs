//! Hashed n-grams, which join the streams before a layer: [`ganglion_model::NGrams`] has the equations.

use bevy_ecs::prelude::*;
use ganglion_kernels::Convolution;
use ganglion_model::Part;

use super::streams::write;
use crate::{
    compute::{BAND_ROWS, Compute},
    kv::KvCache,
    step::{FailedRows, Fault, Heads, Residual, Streams},
    weights::{Io, NGramTable, Step, layer_span},
};

/// The minimum magnitude of a gate's score.
const MIN_SCORE: f32 = 1e-6;

/// Reads each row's n-grams from flash, into [`Heads::mixed`].
pub(super) fn read_ngrams(
    step: Step,
    compute: Res<Compute>,
    fault: Res<Fault>,
    tables: Query<&NGramTable>,
    mut io: Io,
    mut heads: ResMut<Heads>,
) -> Result {
    let (model, batch) = (step.model()?, &*step.batch);
    let Some((number, ngrams)) = model.architecture.ngrams_at(batch.layer) else { return Ok(()) };
    let _span = layer_span!(compute, "read n-grams", step);
    let wanted = batch.runs.iter().flat_map(|run| {
        run.rows.clone().flat_map(move |row| {
            let own = batch.rows[run.rows.start..=row].iter().rev().filter_map(|row| row.token);
            ngrams.rows_for(own.chain(run.earlier.into_iter().take(run.position)))
        })
    });
    let (table, mut index) = (tables.get(model.ngram_tables[number])?, 0);
    let out = heads.mixed.values.rows_mut(batch.rows(), ngrams.embedding());
    table.for_each_row(wanted, &mut io.of(batch.model)?, batch.layer, |found| {
        match found {
            Ok((matrix, row)) => compute.kernels.matrix_row(
                matrix,
                row,
                &mut out[index * ngrams.width..][..ngrams.width],
            ),
            Err(error) => fault.raise_for(FailedRows::Row(index / ngrams.heads.len()), error),
        }
        index += 1;
    })
}

/// Adds the n-gram embeddings to the streams, each through its gate, and then adds their convolution.
pub(super) fn add_ngrams(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    streams: ResMut<Streams>,
    mut residual: ResMut<Residual>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let Some((number, ngrams)) = architecture.ngrams_at(step.batch.layer) else { return Ok(()) };
    let _span = layer_span!(compute, "n-grams", step);
    let (hidden, width, cols) =
        (architecture.hidden, architecture.residual_width(), ngrams.embedding());
    let (Heads { mixed, output, .. }, kernels) = (heads.into_inner(), compute.kernels);
    let Streams { values: streams, normed, gates: keys, writes, .. } = streams.into_inner();
    let normalize = |rows: &mut [f32], norm| {
        compute.renormalize_groups(rows, hidden, layer.vector(norm), architecture.norm_eps);
    };

    compute.pool.for_each(mixed.bands(rows, cols, BAND_ROWS), |(values, blocks)| {
        compute.round(values, cols, blocks);
    });
    compute.multiply([
        (step.weight(Part::NGramKey)?, mixed.inputs(rows, cols), keys.grid(rows, width)),
        (step.weight(Part::NGramValue)?, mixed.inputs(rows, cols), output.grid(rows, hidden)),
    ]);
    let bands = streams.bands_mut(rows, width).zip(residual.0.bands_mut(rows, hidden));
    let bands = bands.zip(writes.bands(rows, width / hidden)).zip(output.bands(rows, hidden));
    let bands = bands.zip(keys.bands_mut(rows, width).zip(normed.values.bands_mut(rows, width)));
    compute.pool.for_each(bands, |((((streams, outputs), writes), values), (keys, gated))| {
        write(&compute, streams, outputs, writes);
        gated.copy_from_slice(streams);
        normalize(gated, Part::NGramQueryNorm);
        normalize(keys, Part::NGramKeyNorm);
        for (index, (query, key)) in gated.chunks_mut(hidden).zip(keys.chunks(hidden)).enumerate() {
            let score = kernels.dot(query, key) / (hidden as f32).sqrt();
            let mut gate = [1.0];
            kernels.gate(&mut gate, &[score.abs().max(MIN_SCORE).sqrt().copysign(score)]);
            query.fill(0.0);
            kernels.add_scaled(query, &values[index * hidden / width * hidden..], gate[0]);
        }
        kernels.add_scaled(streams, gated, 1.0);
        normalize(gated, Part::NGramConvolutionNorm);
    });

    let mut out = streams.grid(rows, width);
    let mut scratch = keys.grid(rows, width);
    for run in &step.batch.runs {
        let bands = out.take_rows(run.rows.len()).bands(BAND_ROWS);
        let bands = bands.zip(scratch.take_rows(run.rows.len()).bands(BAND_ROWS));
        let state = caches
            .get_mut(run.sequence)?
            .into_inner()
            .state_mut(architecture.layers.len() + number)?;
        state.advance(run, &normed.values, |recurrence| {
            let rows = recurrence.rows;
            let convolution = Convolution {
                rows: &|index| rows(index),
                weights: layer.vector(Part::NGramConvolution),
                bias: &[],
                taps: ngrams.taps,
                dilation: ngrams.multipliers.len(),
            };
            compute.pool.for_each(bands, |((first, mut streams), (_, mut scratch))| {
                for row in 0..streams.rows() {
                    kernels.convolve(convolution, run.position + first + row, scratch.row(0));
                    kernels.silu(scratch.row(0), 1.0);
                    kernels.add_scaled(streams.row(row), scratch.row(0), 1.0);
                }
            });
        });
    }
    Ok(())
}
