//! The projections around a mixer: from the residual stream to attention's heads, and from any mixer's output
//! to the feed-forward network's input.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_model::{Architecture, KvSource, Mixer, Part, Rope, Temperature};

use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix},
    step::{Heads, Normed, Residual},
    weights::{ModelLayer, Step, layer_span},
};

/// Normalises the rows for any mixer, and for attention projects them to queries, keys and values.
pub(crate) fn project(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    mut normed: ResMut<Normed>,
    heads: ResMut<Heads>,
) -> Result {
    if step.batch.on_gpu().mixer {
        return Ok(());
    }
    let _span = layer_span!(compute, "project", step);
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, norm) = (architecture.hidden, layer.vector(Part::MixerNorm));
    if !norm.is_empty() {
        let residual = residual.0.rows(rows, hidden);
        compute.normalize_all(residual, norm, architecture.norm_eps, &mut normed.0);
    }
    let Some(attention) = layer.attention().filter(|it| it.latent().is_none()) else {
        return Ok(());
    };

    // Multiply by whichever of the four matrices the layer has.
    let Heads { queries, keys, values, gates, rotations, .. } = heads.into_inner();
    let (inputs, fixed) = (normed.0.inputs(rows, hidden), step.fixed()?);
    let products = [
        (Part::Key, &mut *keys),
        (Part::Value, &mut *values),
        (Part::MixerGate, gates),
        (Part::Query, &mut *queries),
    ];
    compute.multiply(products.into_iter().filter_map(|(part, out)| {
        let matrix = SlicedMatrix::new(layer.tensor(part)?, fixed);
        Some((matrix, inputs, out.grid(rows, matrix.tensor.rows)))
    }));

    // Finish the heads, a band of rows to a thread. A layer that reads another's cache has no keys.
    let (dim, finisher) =
        (attention.head_dim, HeadPostprocess::new(&compute, architecture, layer, attention));
    let (wide, narrow) = (attention.heads * dim, attention.cached_heads() * dim);
    let mut cached = keys.bands_mut(rows, narrow).zip(values.bands_mut(rows, narrow));
    let bands = queries.bands_mut(rows, wide).zip(rotations.bands(rows, finisher.stride));
    compute.pool.for_each(
        bands.map(|band| (band, cached.next())),
        |((queries, rotations), cached)| {
            finisher.rotated(queries, wide, rotations, [Part::QueryBias, Part::QueryNorm]);
            if let Some((keys, values)) = cached {
                finisher.values(values, keys);
                finisher.rotated(keys, narrow, rotations, [Part::KeyBias, Part::KeyNorm]);
            }
        },
    );
    if let Some(Temperature { rate, period, .. }) = attention.temperature {
        for (row, queries) in
            step.batch.rows.iter().zip(queries.rows_mut(rows, wide).chunks_mut(wide))
        {
            if let periods @ 1.. = row.position as usize / period {
                let factor = 1.0 + rate * (periods as f32).ln_1p();
                queries.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }
    Ok(())
}

/// How many sines and cosines a row has for these `ropes`.
pub(super) fn rotation_width(ropes: &[Rope]) -> usize {
    ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum()
}

/// The part of a row's sines and cosines that belongs to the `rope` with this index.
pub(super) fn rotation_range(ropes: &[Rope], rope: usize) -> Range<usize> {
    rotation_width(&ropes[..rope])..rotation_width(&ropes[..=rope])
}

/// The bias, norm and RoPE that a layer applies to its heads after projecting them.
struct HeadPostprocess<'a> {
    compute: &'a Compute,
    layer: &'a ModelLayer,
    attention: &'a ganglion_model::Attention,
    epsilon: f32,
    /// The width of a row's rotations, and this layer's part of them.
    stride: usize,
    rotation: Range<usize>,
}

impl<'a> HeadPostprocess<'a> {
    fn new(
        compute: &'a Compute,
        Architecture { ropes, norm_eps, .. }: &Architecture,
        layer: &'a ModelLayer,
        attention: &'a ganglion_model::Attention,
    ) -> Self {
        Self {
            compute,
            layer,
            attention,
            epsilon: *norm_eps,
            stride: rotation_width(ropes),
            rotation: rotation_range(ropes, attention.rope),
        }
    }

    /// Gives rows of queries or keys their bias, their norm and their rotation.
    fn rotated(&self, rows: &mut [f32], width: usize, rotations: &[f32], [bias, norm]: [Part; 2]) {
        let kernels = self.compute.kernels;
        self.layer.add_bias(kernels, bias, rows);
        self.compute.renormalize(rows, self.layer.vector(norm), self.epsilon);
        for (heads, rotations) in rows.chunks_mut(width).zip(rotations.chunks(self.stride)) {
            kernels.rotate(heads, self.attention.head_dim, &rotations[self.rotation.clone()]);
        }
    }

    /// In Gemma the values may be the unfinished `keys`, and may have a norm without weights.
    fn values(&self, values: &mut [f32], keys: &[f32]) {
        let (&Self { layer, attention, epsilon, .. }, kernels) = (self, self.compute.kernels);
        if attention.kv == KvSource::Key {
            values.copy_from_slice(keys);
            layer.add_bias(kernels, Part::KeyBias, values);
        }
        layer.add_bias(kernels, Part::ValueBias, values);
        if attention.normalize_values {
            kernels.rms_norm_each(values, attention.head_dim, &[], epsilon);
        }
    }
}

/// Projects the mixed values into the residual stream, and normalises that for the clusters.
pub(crate) fn add_output(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    mut residual: ResMut<Residual>,
    mut normed: ResMut<Normed>,
) -> Result {
    if step.batch.on_gpu().mixer {
        return Ok(());
    }
    let _span = layer_span!(compute, "output", step);
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);
    let (wide, kernels) = (layer.spec.mixer.width(hidden), compute.kernels);
    let (Heads { gates, mixed, output, .. }, norm) =
        (heads.into_inner(), layer.vector(Part::FfnNorm));
    if step.only_caches()? {
        return Ok(());
    }
    if layer.spec.mixer == Mixer::Absent {
        compute.normalize_all(residual.0.rows(rows, hidden), norm, epsilon, &mut normed.0);
        return Ok(());
    }

    let is_gated = layer.attention().is_some() && layer.has(Part::MixerGate);
    let mut gates = gates.bands(if is_gated { rows } else { 0 }, wide);
    let bands = mixed.bands(rows, wide, BAND_ROWS).map(|band| (band, gates.next()));
    compute.pool.for_each(bands, |((values, blocks), gates)| {
        gates.into_iter().for_each(|gates| kernels.gate(values, gates));
        compute.round(values, wide, blocks);
    });
    compute.multiply([(
        step.weight(Part::MixerOutput)?,
        mixed.inputs(rows, wide),
        output.grid(rows, hidden),
    )]);

    let bands = residual
        .0
        .bands_mut(rows, hidden)
        .zip(output.bands_mut(rows, hidden))
        .zip(normed.0.bands(rows, hidden, BAND_ROWS));
    compute.pool.for_each(bands, |((residual, output), band)| {
        layer.add_bias(kernels, Part::MixerOutputBias, output);
        compute.renormalize(output, layer.vector(Part::PostMixerNorm), epsilon);
        kernels.add_scaled(residual, output, architecture.residual_scale);
        if !norm.is_empty() {
            compute.normalize(residual, norm, epsilon, band);
        }
    });
    Ok(())
}
