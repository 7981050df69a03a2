//! Recurrent mixers: they stand in for attention, between `project` and `add_output`. A short
//! convolution is computed here, and the others in files of their own.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_kernels::Convolution;
use ganglion_model::{Architecture, Mamba, Mixer, Part};
use ganglion_plan::StateShape;

use super::{delta_net, mamba};
use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix},
    kv::{KvCache, Recurrence},
    step::{Heads, Normed},
    weights::{ModelLayer, RECURRENT_INPUTS, Step, layer_span},
};

/// Projects the rows to the mixer's channels, and to its gates.
pub(crate) fn project_channels(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    heads: ResMut<Heads>,
) -> Result {
    let (mixer, hidden) = (step.layer()?.spec.mixer, step.model()?.architecture.hidden);
    let Some(shape) = StateShape::of(mixer, hidden).filter(|_| mixer.attention().is_none()) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "project", step);
    let (rows, stride) = (step.batch.rows(), shape.projected);
    let (inputs, Heads { channels, mixed, .. }) =
        (normed.0.inputs(rows, hidden), heads.into_inner());
    let width = mixer.width(hidden);
    if !step.batch.on_gpu().mixer {
        let (layer, fixed, mut out) = (step.layer()?, step.fixed()?, channels.grid(rows, stride));
        let matrix = |part| Some(SlicedMatrix::new(layer.tensor(part)?, fixed));
        let products = RECURRENT_INPUTS
            .into_iter()
            .filter_map(matrix)
            .map(|it| (it, inputs, out.take_cols(it.tensor.rows)));
        compute.multiply(
            products.chain(
                matrix(Part::MixerGate).map(|it| (it, inputs, mixed.values.grid(rows, width))),
            ),
        );
    }
    match mixer {
        Mixer::DeltaNet(net) if net.grouped_input || net.grouped_gates => {
            let bands = channels.bands_mut(rows, stride).zip(mixed.values.bands_mut(rows, width));
            compute.pool.for_each(bands, |(channels, gates)| {
                let scratch = &mut compute.workspace().floats;
                for (row, gates) in channels.chunks_mut(stride).zip(gates.chunks_mut(width)) {
                    delta_net::ungroup(net, row, gates, scratch);
                }
            });
        }
        Mixer::Convolution(_) => compute.pool.for_each(channels.bands_mut(rows, stride), |band| {
            for row in band.chunks_mut(stride) {
                let (gates, rest) = row.split_at_mut(hidden);
                compute.kernels.scale_each(gates, &rest[hidden..]);
            }
        }),
        _ => {}
    }
    Ok(())
}

/// Takes each sequence's state through the positions in its journal, and then through its rows.
pub(crate) fn recur(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (layer, rows, compute) = (step.layer()?, step.batch.rows(), &*compute);
    let (mixer, &Architecture { hidden, norm_eps: epsilon, .. }) =
        (layer.spec.mixer, &step.model()?.architecture);
    let Some(shape) = StateShape::of(mixer, hidden).filter(|_| mixer.attention().is_none()) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "attend", step);
    let (Heads { channels, queries, mixed, .. }, width) = (heads.into_inner(), mixer.width(hidden));
    let (mut recalled, mut out) = (queries.grid(rows, width), mixed.values.grid(rows, width));

    for run in &step.batch.runs {
        let (recalled, out) = (recalled.take_rows(run.rows.len()), out.take_rows(run.rows.len()));
        let state = caches.get_mut(run.sequence)?.into_inner().state_mut(step.batch.layer)?;
        state.advance(run, channels, |Recurrence { matrices, positions, folded, rows }| {
            let convolution = Convolution {
                rows: &|index| rows(index),
                weights: layer.vector(Part::Convolution),
                bias: layer.vector(Part::ConvolutionBias),
                taps: shape.history + 1,
                dilation: 1,
            };
            let pass = Pass { compute, layer, convolution, positions, folded, epsilon };
            match mixer {
                Mixer::DeltaNet(net) => delta_net::recur(&pass, net, matrices, recalled, out),
                Mixer::Mamba(mamba) => mamba::scan(&pass, mamba, matrices, recalled, out),
                _ => compute.pool.for_each(out.bands(BAND_ROWS), |(first, mut band)| {
                    for (index, position) in (run.position + first..).take(band.rows()).enumerate()
                    {
                        compute.kernels.convolve(convolution, position, band.row(index));
                        let own = rows(position + shape.history);
                        compute.kernels.scale_each(band.row(index), &own[hidden..]);
                    }
                }),
            }
        });
    }
    if let Mixer::Mamba(Mamba { groups, .. }) = mixer {
        compute.pool.for_each(mixed.values.bands_mut(rows, width), |band| {
            compute.renormalize_groups(
                band,
                width / groups,
                layer.vector(Part::StateNorm),
                epsilon,
            );
        });
    }
    Ok(())
}

/// What a mixer with matrices needs, to take one sequence through a layer.
pub(super) struct Pass<'a> {
    pub compute: &'a Compute,
    pub layer: &'a ModelLayer,
    pub convolution: Convolution<'a>,
    /// As in a [`Recurrence`].
    pub positions: Range<usize>,
    pub folded: usize,
    pub epsilon: f32,
}
