//! Attention: stores each row's key and value in the KV cache, and attends to the visible positions.

use bevy_ecs::prelude::*;
use ganglion_kernels::{Attention, PAGE_POSITIONS};
use ganglion_model::{KvSource, Part};
use ganglion_plan::head_page;

use super::indexer::{is_sparse, selected_pages};
use crate::{
    compute::Compute,
    kv::KvCache,
    step::{Batch, CurrentPlan, Heads},
    weights::{Model, Step, layer_span},
};

/// Stores each row's key and value, and mixes the values that it sees.
pub(crate) fn attend(
    step: Step,
    compute: Res<Compute>,
    plan: Res<CurrentPlan>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some(spec) = layer.attention().filter(|_| !step.batch.on_gpu().mixer) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "attend", step);
    let (layout, heads) = (head_page(spec, step.model()?.footprint.kv), heads.into_inner());
    let width = spec.cached_heads() * spec.head_dim;
    let values = heads.values.rows(if layout.latent.is_some() { 0 } else { rows }, width);
    store_rows(
        &compute,
        (step.model()?, step.batch.layer),
        &step.batch,
        [heads.keys.rows(rows, width), values],
        &mut caches,
    )?;
    if step.only_caches()? {
        return Ok(());
    }

    let (dim, value_dim, group) = (spec.head_dim, layout.value_dim(), spec.heads / spec.kv_heads);
    let (Heads { queries, channels, mixed, selected, .. }, wide) = (heads, spec.heads * dim);
    let (queries, selected) = (queries.rows(rows, wide), &*selected);
    let out = if layout.latent.is_some() { channels } else { &mut mixed.values };
    let mut out = out.grid(rows, spec.heads * value_dim);
    // The queries of one KV head share a pass over it, unless that would leave a thread idle.
    let passes = spec.kv_heads * step.batch.runs.len().max(rows / Attention::rows_in_a_pass(group));
    let share = group.div_ceil((compute.pool.threads() / passes.max(1)).max(1));

    // All the sequences' heads are shared out together, since one may have fewer than there are threads.
    let caches = caches.as_readonly();
    let tiles =
        step.batch.runs.iter().filter_map(|run| Some((run, caches.get(run.sequence).ok()?)));
    let tiles = tiles.flat_map(|(run, cache)| {
        // Rows that select their own pages cannot share a pass.
        let is_sparse = spec.indexer.is_some_and(|it| is_sparse(it, run.positions().end - 1));
        let band = if is_sparse { 1 } else { Attention::rows_in_a_pass(share) };
        let width = move |left: usize| (1 + (left / value_dim - 1) % group).min(share) * value_dim;
        out.take_rows(run.rows.len()).strips(width).flat_map(move |(col, out)| {
            out.bands(band).map(move |(row, out)| (run, cache, col / value_dim, row, out))
        })
    });
    compute.pool.for_each(tiles, |(run, cache, head, row, out)| {
        let part = layer.kv.offset + head / group * layout.bytes();
        let own = |_| selected_pages(selected.row(run.rows.start + row, plan.0.widths.selected));
        let attention = Attention {
            layout,
            pages: &|index| &cache.page(layer.kv.kind, index)[part..][..layout.bytes()],
            queries: &queries[(run.rows.start + row) * wide + head * dim..],
            stride: wide,
            // An assistant's row has no key of its own.
            position: run.position + row - usize::from(spec.kv == KvSource::Target),
            scale: spec.scale,
            window: spec.window.unwrap_or(usize::MAX),
            sinks: layer.vector(Part::Sinks).get(head..).unwrap_or_default(),
            selected: spec.indexer.map_or(&[], own),
        };
        compute.kernels.attend(attention, out, &mut compute.workspace().floats);
    });
    Ok(())
}

/// Writes a `batch`'s keys and values for one layer to their sequences' `caches`. Latent keys have no values.
pub(super) fn store_rows(
    compute: &Compute,
    (model, index): (&Model, usize),
    batch: &Batch,
    [keys, values]: [&[f32]; 2],
    caches: &mut Query<&mut KvCache>,
) -> Result {
    let layer = &model.layers[index];
    let Some(spec) = layer.attention().filter(|it| it.cached_heads() > 0) else { return Ok(()) };
    let (layout, count, dim) = (head_page(spec, model.footprint.kv), spec.kv_heads, spec.head_dim);
    for run in &batch.runs {
        let positions = run.positions();
        let pages = positions.start / PAGE_POSITIONS..positions.end.div_ceil(PAGE_POSITIONS);
        let parts =
            caches.get_mut(run.sequence)?.into_inner().pages_mut(layer.kv.kind, pages).flat_map(
                |(index, page)| {
                    let heads = page[layer.kv.offset..].chunks_mut(layout.bytes()).take(count);
                    heads.enumerate().map(move |(head, part)| (index * PAGE_POSITIONS, head, part))
                },
            );
        compute.pool.for_each(parts, |(first, head, part)| {
            for position in first.max(positions.start)..positions.end.min(first + PAGE_POSITIONS) {
                let at = ((run.rows.start + position - run.position) * count + head) * dim;
                let value = values.get(at..at + dim).unwrap_or_default();
                compute.kernels.store_kv(layout, part, position, &keys[at..at + dim], value);
            }
        });
    }
    Ok(())
}
