//! Attention: from the residual stream to the feed-forward network's input.

use bevy_ecs::prelude::*;
use ganglion_kernels::{Attention, PAGE_POSITIONS};
use ganglion_model::{KvSource, Part, Rope};
use ganglion_plan::head_page;

use crate::world::{
    BAND_ROWS, Compute, Heads, KvCache, Normed, Residual, Settings, Step, layer_span, matrix,
};

/// Normalises the rows for any mixer, and for attention projects them to queries, keys and values.
pub(crate) fn project(
    step: Step,
    compute: Res<Compute>,
    settings: Res<Settings>,
    residual: Res<Residual>,
    mut normed: ResMut<Normed>,
    heads: ResMut<Heads>,
) -> Result {
    let _span = layer_span!(compute, "project", step);
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);
    let norm = layer.vector(Part::MixerNorm);
    compute.normalize_all(residual.0.rows(rows, hidden), norm, epsilon, &mut normed.0);
    let Some(attention) = layer.attention() else { return Ok(()) };

    let (dim, inputs) = (attention.head_dim, normed.0.inputs(rows, hidden));
    let (wide, narrow) = (attention.heads * dim, attention.cached_heads() * dim);
    let Heads { queries, keys, values, gates, rotations, .. } = heads.into_inner();
    let fixed = step.fixed()?;
    let products = [
        (Part::Key, &mut *keys),
        (Part::Value, &mut *values),
        (Part::MixerGate, gates),
        (Part::Query, &mut *queries),
    ];
    compute.multiply(products.into_iter().filter_map(|(part, out)| {
        let tensor = layer.tensor(part)?;
        Some((matrix(tensor, fixed), inputs, out.grid(rows, tensor.rows)))
    }));

    let turned = |rope: &Rope| 2 * rope.frequencies.len();
    let start: usize = architecture.ropes[..attention.rope].iter().map(turned).sum();
    let rotation = start..start + turned(&architecture.ropes[attention.rope]);
    let (kernels, stride) = (compute.kernels, settings.plan.widths.rotations);
    let finish = |heads: &mut [f32], width, rotations: &[f32], [bias, norm]: [Part; 2]| {
        layer.add_bias(kernels, bias, heads);
        compute.renormalize(heads, layer.vector(norm), epsilon);
        for (heads, rotations) in heads.chunks_mut(width).zip(rotations.chunks(stride)) {
            kernels.rotate(heads, dim, &rotations[rotation.clone()]);
        }
    };
    // A layer that reads another's cache has no bands of keys and values.
    let mut cached = (keys.rows_mut(rows, narrow).chunks_mut(BAND_ROWS * narrow.max(1)))
        .zip(values.rows_mut(rows, narrow).chunks_mut(BAND_ROWS * narrow.max(1)));
    let bands = (queries.rows_mut(rows, wide).chunks_mut(BAND_ROWS * wide))
        .zip(rotations.rows(rows, stride).chunks(BAND_ROWS * stride))
        .map(|band| (band, cached.next()));
    compute.pool.for_each(bands, |((queries, rotations), cached)| {
        finish(queries, wide, rotations, [Part::QueryBias, Part::QueryNorm]);
        let Some((keys, values)) = cached else { return };
        if attention.kv == KvSource::Key {
            values.copy_from_slice(keys);
            layer.add_bias(kernels, Part::KeyBias, values);
        }
        layer.add_bias(kernels, Part::ValueBias, values);
        if attention.normalize_values {
            kernels.rms_norm_each(values, dim, &[], epsilon);
        }
        finish(keys, narrow, rotations, [Part::KeyBias, Part::KeyNorm]);
    });
    Ok(())
}

/// Stores each row's key and value, and mixes the values that it sees.
pub(crate) fn attend(
    step: Step,
    compute: Res<Compute>,
    settings: Res<Settings>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some(spec) = layer.attention() else { return Ok(()) };
    let _span = layer_span!(compute, "attend", step);
    let layout = head_page(spec, settings.plan.kv);
    let (dim, group) = (spec.head_dim, spec.heads / spec.kv_heads);
    let (wide, narrow) = (spec.heads * dim, spec.cached_heads() * dim);
    let Heads { queries, keys, values, mixed, .. } = heads.into_inner();
    let (queries, keys, values) =
        (queries.rows(rows, wide), keys.rows(rows, narrow), values.rows(rows, narrow));
    let mut mixed = mixed.values.grid(rows, wide);

    for run in &step.batch.runs {
        let mut cache = caches.get_mut(run.sequence)?;
        let positions = run.position..run.position + run.rows.len();
        let parts = cache.next_pages(positions.len()).flat_map(|(index, page)| {
            let heads =
                page[layer.kv_offset..].chunks_mut(layout.bytes()).take(spec.cached_heads());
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

        let cache = &*cache;
        let heads = mixed.take_rows(run.rows.len()).strips(|_| group * dim);
        let tiles = heads.flat_map(|(col, out)| {
            out.bands(Attention::rows_in_a_pass(group)).map(move |(row, out)| (col, row, out))
        });
        compute.pool.for_each(tiles, |(col, row, out)| {
            let part = layer.kv_offset + col / (group * dim) * layout.bytes();
            let attention = Attention {
                layout,
                pages: &|index| &cache.page(index)[part..][..layout.bytes()],
                queries: &queries[(run.rows.start + row) * wide + col..],
                stride: wide,
                position: run.position + row,
                scale: spec.scale,
                window: spec.window.unwrap_or(usize::MAX),
                sinks: layer.vector(Part::Sinks).get(col / dim..).unwrap_or_default(),
            };
            compute.kernels.attend(attention, out, &mut compute.workspace().floats);
        });
    }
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
    let mut gates = gates.rows(if is_gated { rows } else { 0 }, wide).chunks(BAND_ROWS * wide);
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

    let bands = (residual.0.rows_mut(rows, hidden).chunks_mut(BAND_ROWS * hidden))
        .zip(output.rows_mut(rows, hidden).chunks_mut(BAND_ROWS * hidden))
        .zip(normed.0.bands(rows, hidden, BAND_ROWS));
    compute.pool.for_each(bands, |((residual, output), band)| {
        layer.add_bias(kernels, Part::MixerOutputBias, output);
        compute.renormalize(output, layer.vector(Part::PostMixerNorm), epsilon);
        kernels.add_scaled(residual, output, architecture.residual_scale);
        compute.normalize(residual, layer.vector(Part::FfnNorm), epsilon, band);
    });
    Ok(())
}
