//! Attention: from the residual stream to the feed-forward network's input.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_kernels::{Attention, PAGE_POSITIONS};
use ganglion_model::{Architecture, KvSource, Part, Rope};
use ganglion_plan::head_page;

use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix},
    kv::KvCache,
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
    let _span = layer_span!(compute, "project", step);
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, norm) = (architecture.hidden, layer.vector(Part::MixerNorm));
    compute.normalize_all(
        residual.0.rows(rows, hidden),
        norm,
        architecture.norm_eps,
        &mut normed.0,
    );
    let Some(attention) = layer.attention() else { return Ok(()) };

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
        (attention.head_dim, Finisher::new(&compute, architecture, layer, attention));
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
    Ok(())
}

/// How many sines and cosines a row has for these `ropes`.
pub(super) fn rotation_width(ropes: &[Rope]) -> usize {
    ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum()
}

/// What a layer does to its heads after the matrices.
struct Finisher<'a> {
    compute: &'a Compute,
    layer: &'a ModelLayer,
    attention: &'a ganglion_model::Attention,
    epsilon: f32,
    /// The width of a row's rotations, and this layer's part of them.
    stride: usize,
    rotation: Range<usize>,
}

impl<'a> Finisher<'a> {
    fn new(
        compute: &'a Compute,
        Architecture { ropes, norm_eps, .. }: &Architecture,
        layer: &'a ModelLayer,
        attention: &'a ganglion_model::Attention,
    ) -> Self {
        let rotation =
            rotation_width(&ropes[..attention.rope])..rotation_width(&ropes[..=attention.rope]);
        Self {
            compute,
            layer,
            attention,
            epsilon: *norm_eps,
            stride: rotation_width(ropes),
            rotation,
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

/// Stores each row's key and value, and mixes the values that it sees.
pub(crate) fn attend(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some(spec) = layer.attention() else { return Ok(()) };
    let _span = layer_span!(compute, "attend", step);
    let layout = head_page(spec, step.model()?.footprint.kv);
    let (dim, group) = (spec.head_dim, spec.heads / spec.kv_heads);
    let (wide, narrow) = (spec.heads * dim, spec.cached_heads() * dim);
    let Heads { queries, keys, values, mixed, .. } = heads.into_inner();
    let (queries, keys, values) =
        (queries.rows(rows, wide), keys.rows(rows, narrow), values.rows(rows, narrow));
    let mut mixed = mixed.values.grid(rows, wide);

    for run in &step.batch.runs {
        let mut cache = caches.get_mut(run.sequence)?;
        let positions = run.position..run.position + run.rows.len();
        let pages = cache.next_pages(positions.len());
        let parts = cache.pages_mut(layer.kv.kind, pages).flat_map(|(index, page)| {
            let heads =
                page[layer.kv.offset..].chunks_mut(layout.bytes()).take(spec.cached_heads());
            heads.enumerate().map(move |(head, part)| (index * PAGE_POSITIONS, head, part))
        });
        compute.pool.for_each(parts, |(first, head, part)| {
            for position in first.max(positions.start)..positions.end.min(first + PAGE_POSITIONS) {
                let at = (run.rows.start + position - run.position) * narrow + head * dim;
                compute.kernels.store_kv(
                    layout,
                    part,
                    position,
                    &keys[at..][..dim],
                    &values[at..][..dim],
                );
            }
        });
    }

    // All the sequences' heads are shared out together, since one may have fewer than there are threads.
    let caches = caches.as_readonly();
    let tiles =
        step.batch.runs.iter().filter_map(|run| Some((run, caches.get(run.sequence).ok()?)));
    let tiles = tiles.flat_map(|(run, cache)| {
        mixed.take_rows(run.rows.len()).strips(|_| group * dim).flat_map(move |(col, out)| {
            let bands = out.bands(Attention::rows_in_a_pass(group));
            bands.map(move |(row, out)| (run, cache, col, row, out))
        })
    });
    compute.pool.for_each(tiles, |(run, cache, col, row, out)| {
        let part = layer.kv.offset + col / (group * dim) * layout.bytes();
        let attention = Attention {
            layout,
            pages: &|index| &cache.page(layer.kv.kind, index)[part..][..layout.bytes()],
            queries: &queries[(run.rows.start + row) * wide + col..],
            stride: wide,
            position: run.position + row,
            scale: spec.scale,
            window: spec.window.unwrap_or(usize::MAX),
            sinks: layer.vector(Part::Sinks).get(col / dim..).unwrap_or_default(),
        };
        compute.kernels.attend(attention, out, &mut compute.workspace().floats);
    });
    Ok(())
}

/// Projects the mixed values into the residual stream, and normalises that for the clusters.
pub(crate) fn add_output(
    step: Step,
    compute: Res<Compute>,
    heads: ResMut<Heads>,
    mut residual: ResMut<Residual>,
    mut normed: ResMut<Normed>,
) -> Result {
    let _span = layer_span!(compute, "output", step);
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);
    let (wide, kernels) = (layer.spec.mixer.width(hidden), compute.kernels);
    let Heads { gates, mixed, output, .. } = heads.into_inner();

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
        compute.normalize(residual, layer.vector(Part::FfnNorm), epsilon, band);
    });
    Ok(())
}
