//! Recurrent mixers: they stand in for attention, between `project` and `add_output`.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_kernels::{Convolution, DeltaHead, GridMut};
use ganglion_model::{DeltaNet, Mixer, Part};
use ganglion_plan::StateShape;

use crate::{
    compute::{BAND_ROWS, Compute},
    kv::KvCache,
    step::{Heads, Normed},
    weights::{ModelLayer, Step, layer_span},
};

/// Projects the rows to the mixer's channels, and to its gates.
pub(crate) fn project_channels(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    heads: ResMut<Heads>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let hidden = step.model()?.architecture.hidden;
    let Some(shape) = StateShape::of(layer.spec.mixer, hidden) else { return Ok(()) };
    let _span = layer_span!(compute, "project", step);
    let (inputs, width) = (normed.0.inputs(rows, hidden), layer.spec.mixer.width(hidden));
    let (Heads { channels, mixed, .. }, stride) = (heads.into_inner(), shape.projected);
    let (mut out, input) = (channels.grid(rows, stride), step.weight(Part::MixerInput)?);
    if let Mixer::DeltaNet(net) = layer.spec.mixer {
        compute.multiply([
            (input, inputs, out.take_cols(net.channels())),
            (step.weight(Part::WriteInput)?, inputs, out.take_cols(net.value_heads)),
            (step.weight(Part::DecayInput)?, inputs, out),
            (step.weight(Part::MixerGate)?, inputs, mixed.values.grid(rows, width)),
        ]);
        return Ok(());
    }
    compute.multiply([(input, inputs, out)]);
    compute.pool.for_each(channels.bands_mut(rows, stride), |band| {
        for row in band.chunks_mut(stride) {
            let (gates, rest) = row.split_at_mut(hidden);
            compute.kernels.scale_each(gates, &rest[hidden..]);
        }
    });
    Ok(())
}

/// Takes each sequence's state through the positions in its journal, and then through its rows.
pub(crate) fn recur(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let (architecture, kernels) = (&step.model()?.architecture, compute.kernels);
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);
    let Some(shape) = StateShape::of(layer.spec.mixer, hidden) else { return Ok(()) };
    let _span = layer_span!(compute, "attend", step);
    let (stride, width) = (shape.projected, layer.spec.mixer.width(hidden));
    let Heads { channels, queries, mixed, .. } = heads.into_inner();
    let (mut recalled, mut mixed) = (queries.grid(rows, width), mixed.values.grid(rows, width));

    for run in &step.batch.runs {
        let cache = caches.get_mut(run.sequence)?;
        let state = cache.into_inner().state_mut().and_then(|it| it.layer_mut(step.batch.layer));
        let state = state.ok_or("a recurrent layer has no state of its own")?;
        let (history, end) = (shape.history, run.position + run.rows.len());
        let positions = state.folded..end;
        let folded = state.folded.max(run.settled).max(end.saturating_sub(StateShape::LAG));
        state.folded = folded;

        let (matrices, mut journal) = state.parts();
        let own = |position: usize| channels.row(run.rows.start + position - run.position, stride);
        let row = |index: usize| match index.checked_sub(history) {
            Some(position) if position >= run.position => own(position),
            _ => journal.row(index),
        };
        let convolution =
            Convolution { rows: &row, weights: layer.vector(Part::Convolution), taps: history + 1 };
        let (recalled, mixed) =
            (recalled.take_rows(run.rows.len()), mixed.take_rows(run.rows.len()));
        if let Mixer::DeltaNet(net) = layer.spec.mixer {
            let pass = DeltaPass { compute: &compute, layer, net, convolution, epsilon };
            pass.run(positions, folded, matrices, recalled, mixed);
        } else {
            compute.pool.for_each(mixed.bands(BAND_ROWS), |(first, mut band)| {
                for (index, position) in (run.position + first..).take(band.rows()).enumerate() {
                    kernels.convolve(convolution, position, band.row(index));
                    kernels.scale_each(band.row(index), &own(position)[hidden..]);
                }
            });
        }
        for position in run.position.max(folded.saturating_sub(history))..end {
            let row = journal.row_mut(position + history);
            row.copy_from_slice(&own(position)[..row.len()]);
        }
    }
    Ok(())
}

/// One sequence's way through a [`DeltaNet`] layer.
struct DeltaPass<'a> {
    compute: &'a Compute,
    layer: &'a ModelLayer,
    net: DeltaNet,
    convolution: Convolution<'a>,
    epsilon: f32,
}

impl<'a> DeltaPass<'a> {
    /// Has each head read its matrix into `recalled`, and replace its `gates` by its output.
    fn run(
        &self,
        positions: Range<usize>,
        folded: usize,
        matrices: &mut [f32],
        recalled: GridMut,
        gates: GridMut,
    ) {
        let &Self { compute, layer, net, epsilon, .. } = self;
        let states = matrices.chunks_mut(matrices.len() / net.value_heads).enumerate();
        let strips = recalled.strips(|_| net.value_dim).zip(gates.strips(|_| net.value_dim));
        compute.pool.for_each(
            states.zip(strips),
            |((head, state), ((_, mut out), (_, mut gates)))| {
                let (head, scratch) = (self.head(head), &mut compute.workspace().floats);
                compute.kernels.delta_rule(
                    head,
                    positions.clone(),
                    folded,
                    state,
                    &mut out,
                    scratch,
                );
                for row in 0..out.rows() {
                    compute.renormalize(out.row(row), layer.vector(Part::StateNorm), epsilon);
                    compute.kernels.swiglu(gates.row(row), out.row(row));
                }
            },
        );
    }

    fn head(&self, head: usize) -> DeltaHead<'a> {
        let &Self { layer, net, convolution, .. } = self;
        let (keys, query) = (net.key_heads * net.key_dim, net.key_head(head) * net.key_dim);
        DeltaHead {
            convolution,
            key_dim: net.key_dim,
            value_dim: net.value_dim,
            query,
            key: keys + query,
            value: 2 * keys + head * net.value_dim,
            write: net.channels() + head,
            decay: net.channels() + net.value_heads + head,
            decay_bias: layer.vector(Part::DecayBias)[head],
            decay_scale: layer.vector(Part::DecayScale)[head],
        }
    }
}
