//! Sparse attention's indexer, which comes before `attend`: it keeps a key for each block of positions,
//! and selects the blocks that a row sees.

use std::ops::Range;

use bevy_ecs::prelude::*;
use bytemuck::{cast_slice, cast_slice_mut};
use ganglion_kernels::{MAX_HEAD_DIM, PAGE_POSITIONS, SelectedPage};
use ganglion_model::{Indexer, Part};
use ganglion_plan::IndexPage;

use super::{
    attention::{rotation_range, rotation_width},
    embed::find_rotation,
};
use crate::{
    compute::Compute,
    kv::KvCache,
    step::{CurrentPlan, Heads, Normed},
    weights::{Step, layer_span},
};

/// Whether there are more whole blocks up to a `position` than it may see.
pub(super) fn is_sparse(indexer: Indexer, position: usize) -> bool {
    (position + 1) / indexer.block > indexer.budget
}

/// The pages in a `row` of [`Heads::selected`]. There are none if it sees every position.
pub(super) fn selected_pages(row: &[SelectedPage]) -> &[SelectedPage] {
    &row[1..][..row[0].index as usize]
}

/// Adds the keys of the blocks that the step completes to the KV cache.
pub(crate) fn index_blocks(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    heads: ResMut<Heads>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let (model, layer, rows) = (step.model()?, step.layer()?, step.batch.rows());
    let Some(spec) = layer.attention() else { return Ok(()) };
    let Some((indexer, layout)) = spec.indexer.zip(IndexPage::of(spec, model.footprint.kv)) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "index", step);
    let (architecture, Indexer { head_dim: dim, block, .. }) = (&model.architecture, indexer);
    let (Heads { channels, mixed, .. }, rope) =
        (heads.into_inner(), &architecture.ropes[spec.rope]);
    let (inputs, mut out) = (
        normed.0.inputs(rows, architecture.hidden),
        channels.grid(rows, (1 + indexer.heads) * dim),
    );
    compute.multiply([
        (step.weight(Part::IndexKey)?, inputs, out.take_cols(dim)),
        (step.weight(Part::IndexQuery)?, inputs, out),
    ]);

    let rotation = &mut [0.0; MAX_HEAD_DIM][..2 * rope.frequencies.len()];
    for run in &step.batch.runs {
        let (cache, positions) = (caches.get_mut(run.sequence)?.into_inner(), run.positions());
        let blocks = positions.start / block..positions.end / block;
        let keys = mixed.values.rows_mut(blocks.len(), dim);
        cache.state_mut(step.batch.layer)?.advance(run, channels, |recurrence| {
            keys.fill(0.0);
            for (number, key) in blocks.clone().zip(keys.chunks_mut(dim)) {
                // The journal's index of a block's first position is its last position.
                for index in ((number + 1) * block - 1..).take(block) {
                    compute.kernels.add_scaled(
                        key,
                        (recurrence.rows)(index),
                        (block as f32).recip(),
                    );
                }
            }
        });
        compute.renormalize(keys, layer.vector(Part::IndexKeyNorm), architecture.norm_eps);
        for (number, key) in blocks.zip(keys.chunks_mut(dim)) {
            find_rotation(rope, number * block, rotation);
            compute.kernels.rotate(key, dim, rotation);
            let (page, place) = layout.place(number);
            for (_, page) in cache.pages_mut(layer.kv.kind, page..page + 1) {
                page[layer.kv.offset..][place.clone()].copy_from_slice(cast_slice(key));
            }
        }
    }
    Ok(())
}

/// Fills [`Heads::selected`].
pub(crate) fn select_blocks(
    step: Step,
    compute: Res<Compute>,
    plan: Res<CurrentPlan>,
    heads: ResMut<Heads>,
    caches: Query<&KvCache>,
) -> Result {
    let (model, layer, rows) = (step.model()?, step.layer()?, step.batch.rows());
    let Some(spec) = layer.attention() else { return Ok(()) };
    let Some((indexer, layout)) = spec.indexer.zip(IndexPage::of(spec, model.footprint.kv)) else {
        return Ok(());
    };
    if step.only_caches()? {
        return Ok(());
    }
    let _span = layer_span!(compute, "select", step);
    let (architecture, kernels, dim) = (&model.architecture, compute.kernels, indexer.head_dim);
    let (stride, own) =
        (rotation_width(&architecture.ropes), rotation_range(&architecture.ropes, spec.rope));
    let Heads { channels, rotations, selected, .. } = heads.into_inner();
    let (width, room) = ((1 + indexer.heads) * dim, plan.0.widths.selected);
    let origins =
        step.batch.runs.iter().flat_map(|run| run.positions().map(|it| (run.sequence, it)));
    let rows = origins
        .zip(channels.rows_mut(rows, width).chunks_mut(width))
        .zip(rotations.rows(rows, stride).chunks(stride))
        .zip(selected.rows_mut(rows, room).chunks_mut(room));
    let rows = rows.filter_map(|((((sequence, position), projected), rotations), selected)| {
        selected[0].index = 0;
        let cache = caches.get(sequence).ok().filter(|_| is_sparse(indexer, position))?;
        Some((cache, position, &mut projected[dim..], &rotations[own.clone()], selected))
    });
    compute.pool.for_each(rows, |(cache, position, queries, rotation, selected)| {
        compute.renormalize(queries, layer.vector(Part::IndexQueryNorm), architecture.norm_eps);
        kernels.rotate(queries, dim, rotation);
        let whole = (position + 1) / indexer.block;
        let scores = (0..whole).map(|block| {
            let (page, place) = layout.place(block);
            let key = cast_slice(&cache.page(layer.kv.kind, page)[layer.kv.offset..][place]);
            kernels.rectified_dots(queries, key)
        });
        let mut workspace = compute.workspace();
        let scratch = cast_slice_mut(&mut workspace.floats[..4 * indexer.budget]);
        let blocks = best(scores, indexer.budget, scratch)
            .map(|it| it * indexer.block..(it + 1) * indexer.block);
        let rest = whole * indexer.block..position + 1;
        list_pages(blocks.chain(std::iter::once(rest)), selected);
    });
    Ok(())
}

/// The indices of the `count` highest `scores`, in order. None is negative, and the earlier wins a
/// tie. The `scratch` has room for twice as many.
fn best(
    scores: impl Iterator<Item = f32>,
    count: usize,
    scratch: &mut [[u32; 2]],
) -> impl Iterator<Item = usize> {
    // Ordered best first. The bits of such floats are in the order of their values.
    let (mut len, mut worst) = (0, [u32::MAX; 2]);
    for entry in scores.zip(0..).map(|(score, index)| [!score.to_bits(), index]) {
        if entry < worst {
            (scratch[len], len) = (entry, len + 1);
        }
        if len == scratch.len() {
            (worst, len) = (*scratch.select_nth_unstable(count - 1).1, count);
        }
    }
    scratch[..len].select_nth_unstable(count - 1);
    scratch[..count].sort_unstable_by_key(|&[_, index]| index);
    scratch[..count].iter().map(|&[_, index]| index as usize)
}

/// Fills a `row` of [`Heads::selected`] from some `runs` of positions, which are in order.
fn list_pages(runs: impl Iterator<Item = Range<usize>>, row: &mut [SelectedPage]) {
    let mut count = 0;
    for position in runs.flatten() {
        let index = (position / PAGE_POSITIONS) as u32;
        if count == 0 || row[count].index != index {
            count += 1;
            row[count] = SelectedPage { index, positions: 0 };
        }
        row[count].positions |= 1 << (position % PAGE_POSITIONS);
    }
    row[0].index = count as u32;
}
