//! A residual of several streams: [`ganglion_model::Streams`] has the equations.
//!
//! The blocks are unaware of the streams. Each finds [`Normed`] filled and [`Residual`] zero, and adds its
//! output to the latter as usual. That output is added to the streams when the next block reads them.

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_model::Part::{self, *};

use crate::{
    compute::{BAND_ROWS, Compute},
    step::{Normed, Residual, Streams},
    weights::{Step, layer_span},
};

/// Starts every stream as the token's embedding.
pub(super) fn spread(
    step: Step,
    mut residual: ResMut<Residual>,
    mut streams: ResMut<Streams>,
) -> Result {
    let (architecture, rows) = (&step.model()?.architecture, step.batch.rows());
    let (hidden, width) = (architecture.hidden, architecture.residual_width());
    if architecture.streams.is_some() {
        let embeddings = residual.0.rows_mut(rows, hidden);
        for (row, embedding) in
            streams.values.rows_mut(rows, width).chunks_mut(width).zip(embeddings.chunks(hidden))
        {
            row.chunks_mut(hidden).for_each(|stream| stream.copy_from_slice(embedding));
        }
        embeddings.fill(0.0);
    }
    Ok(())
}

pub(super) fn read_for_mixer(mixer: StreamMixer) -> Result {
    mixer.read([MixerStreamNorm, MixerStreamDown, MixerStreamUp], Some(MixerStreamWrite))
}

pub(super) fn read_for_ffn(mixer: StreamMixer) -> Result {
    mixer.read([FfnStreamNorm, FfnStreamDown, FfnStreamUp], Some(FfnStreamWrite))
}

/// After the last layer, leaves in [`Residual`] what the output matrix reads.
pub(super) fn read_for_output(mixer: StreamMixer) -> Result {
    mixer.read([FinalStreamNorm, FinalStreamDown, FinalStreamUp], None)
}

/// Adds some rows of the latest block's `outputs` to their `streams`, and clears them.
pub(super) fn write(compute: &Compute, streams: &mut [f32], outputs: &mut [f32], writes: &[f32]) {
    let (count, hidden) = (streams.len() / outputs.len(), streams.len() / writes.len());
    for (index, (stream, &share)) in streams.chunks_mut(hidden).zip(writes).enumerate() {
        compute.kernels.add_scaled(stream, &outputs[index / count * hidden..], share);
    }
    outputs.fill(0.0);
}

#[derive(SystemParam)]
pub(super) struct StreamMixer<'w, 's> {
    step: Step<'w, 's>,
    compute: Res<'w, Compute>,
    streams: ResMut<'w, Streams>,
    residual: ResMut<'w, Residual>,
    normed: ResMut<'w, Normed>,
}

impl StreamMixer<'_, '_> {
    /// Mixes the streams for a block that has this `writer`, or else for the output matrix.
    fn read(self, [norm, down, up]: [Part; 3], writer: Option<Part>) -> Result {
        let Self { step, compute, streams, mut residual, mut normed } = self;
        let (architecture, layer, rows) =
            (&step.model()?.architecture, step.layer()?, step.batch.rows());
        let Some(shape) = architecture.streams.filter(|_| layer.has(norm)) else { return Ok(()) };
        if norm != MixerStreamNorm && step.only_caches()? {
            return Ok(());
        }
        let _span = layer_span!(compute, "streams", step);
        let (hidden, width, kernels) =
            (architecture.hidden, architecture.residual_width(), compute.kernels);
        let Streams { values, normed: wide, low_rank, gates, writes } = streams.into_inner();
        let mean = (shape.count as f32).recip();

        let bands = values.bands_mut(rows, width).zip(residual.0.bands_mut(rows, hidden));
        let bands =
            bands.zip(writes.bands(rows, shape.count)).zip(wide.bands(rows, width, BAND_ROWS));
        compute.pool.for_each(bands, |(((streams, outputs), writes), (values, blocks))| {
            write(&compute, streams, outputs, writes);
            let weights = layer.vector(norm).chunks(hidden).cycle();
            for ((stream, out), weights) in
                streams.chunks(hidden).zip(values.chunks_mut(hidden)).zip(weights)
            {
                kernels.rms_norm(stream, weights, architecture.norm_eps, out);
            }
            compute.round(values, width, blocks);
        });

        let (inputs, writer) =
            (wide.inputs(rows, width), writer.map(|it| step.weight(it)).transpose()?);
        let lowered = (step.weight(down)?, inputs, low_rank.values.grid(rows, shape.rank));
        compute.multiply(
            [lowered]
                .into_iter()
                .chain(writer.map(|it| (it, inputs, writes.grid(rows, shape.count)))),
        );
        for write in writes.rows_mut(rows, shape.count) {
            let mut share = [2.0];
            kernels.gate(&mut share, &[*write * mean]);
            *write = share[0];
        }
        compute.pool.for_each(low_rank.bands(rows, shape.rank, BAND_ROWS), |(values, blocks)| {
            kernels.silu(values, mean);
            compute.round(values, shape.rank, blocks);
        });
        compute.multiply([(
            step.weight(up)?,
            low_rank.inputs(rows, shape.rank),
            gates.grid(rows, width),
        )]);

        let bands = wide.values.bands_mut(rows, width).zip(gates.bands(rows, width));
        let outs = normed.0.bands(rows, hidden, BAND_ROWS).zip(residual.0.bands_mut(rows, hidden));
        compute.pool.for_each(
            bands.zip(outs),
            |((streams, gates), ((values, blocks), residual))| {
                values.fill(0.0);
                for (index, (stream, gates)) in
                    streams.chunks_mut(hidden).zip(gates.chunks(hidden)).enumerate()
                {
                    kernels.gate(stream, gates);
                    kernels.add_scaled(&mut values[index / shape.count * hidden..], stream, mean);
                }
                match writer {
                    Some(_) => compute.round(values, hidden, blocks),
                    None => residual.copy_from_slice(values),
                }
            },
        );
        Ok(())
    }
}
