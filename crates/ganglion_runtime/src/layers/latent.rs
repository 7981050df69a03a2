//! Latent attention: the projections before and after `attend`.
//!
//! Keys and values are never decompressed. Each head's query is projected into the latent space instead, and
//! its attention output back out. Prefill does the same, so that a row's result is bit-identical to decoding.

use bevy_ecs::prelude::*;
use ganglion_kernels::{GridMut, InputBlock, Inputs, MAX_KEY_DIM, PANEL_ROWS};
use ganglion_model::Part;

use super::attention::{rotation_range, rotation_width};
use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix, TILE_ROWS, Workspace},
    step::{Heads, Normed},
    weights::{Step, layer_span},
};

/// Gives each row its latent key, and each of its heads a query for such keys.
pub(crate) fn compress(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    heads: ResMut<Heads>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some((spec, latent)) = layer.attention().and_then(|it| Some((it, it.latent()?))) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "project", step);
    let Heads { queries, keys, channels, mixed, rotations, .. } = heads.into_inner();
    let (architecture, dim, rank) = (&step.model()?.architecture, spec.head_dim, latent.rank);
    let (inputs, query) =
        (normed.0.inputs(rows, architecture.hidden), latent.query_dim + dim - rank);

    let key = (step.weight(Part::LatentDown)?, inputs, keys.grid(rows, dim));
    let (matrix, out) = (step.weight(Part::Query)?, channels.grid(rows, spec.heads * query));
    if let Some(low) = latent.query_rank {
        compute
            .multiply([key, (step.weight(Part::QueryDown)?, inputs, mixed.values.grid(rows, low))]);
        compute.pool.for_each(mixed.bands(rows, low, BAND_ROWS), |(values, blocks)| {
            compute.renormalize(values, layer.vector(Part::QueryDownNorm), latent.norm_eps);
            compute.round(values, low, blocks);
        });
        compute.multiply([(matrix, mixed.inputs(rows, low), out)]);
    } else {
        compute.multiply([key, (matrix, inputs, out)]);
    }

    let (stride, own) =
        (rotation_width(&architecture.ropes), rotation_range(&architecture.ropes, spec.rope));
    let rotate = |source: &[f32], out: &mut [f32], rotation: &[f32]| {
        out.copy_from_slice(source);
        if latent.pairs_adjacent {
            let (evens, odds) = out.split_at_mut(source.len() / 2);
            for ((even, odd), pair) in evens.iter_mut().zip(odds).zip(source.as_chunks().0) {
                [*even, *odd] = *pair;
            }
        }
        compute.kernels.rotate(out, source.len(), rotation);
    };
    let bands = keys.bands_mut(rows, dim).zip(rotations.bands(rows, stride));
    let bands = bands.zip(
        queries.bands_mut(rows, spec.heads * dim).zip(channels.bands(rows, spec.heads * query)),
    );
    compute.pool.for_each(bands, |((keys, rotations), (queries, projected))| {
        let mut heads = queries.chunks_mut(dim).zip(projected.chunks(query));
        for (key, rotations) in keys.chunks_mut(dim).zip(rotations.chunks(stride)) {
            let (rotation, (compressed, end)) = (&rotations[own.clone()], key.split_at_mut(rank));
            compute.renormalize(compressed, layer.vector(Part::LatentNorm), latent.norm_eps);
            let copy = &mut [0.0; MAX_KEY_DIM][..end.len()];
            copy.copy_from_slice(end);
            rotate(copy, end, rotation);
            for (query, projected) in heads.by_ref().take(spec.heads) {
                rotate(&projected[latent.query_dim..], &mut query[rank..], rotation);
            }
        }
    });
    let (source, out) =
        (channels.rows(rows, spec.heads * query), queries.grid(rows, spec.heads * dim));
    multiply_heads(&compute, step.weight(Part::KeyUp)?, spec.heads, source, out);
    Ok(())
}

/// Takes each head's mixed latent vectors to its values.
pub(crate) fn expand(step: Step, compute: Res<Compute>, heads: ResMut<Heads>) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some((spec, latent)) = layer.attention().and_then(|it| Some((it, it.latent()?))) else {
        return Ok(());
    };
    let _span = layer_span!(compute, "output", step);
    let Heads { channels, mixed, .. } = heads.into_inner();
    let source = channels.rows(rows, spec.heads * latent.rank);
    let out = mixed.values.grid(rows, spec.heads * latent.value_dim);
    if !step.only_caches()? {
        multiply_heads(&compute, step.weight(Part::ValueUp)?, spec.heads, source, out);
    }
    Ok(())
}

/// Multiplies the start of each head in the rows of `source` by that head's rows of `matrix`, into
/// the start of the same head in `out`.
fn multiply_heads(
    compute: &Compute,
    matrix: SlicedMatrix,
    heads: usize,
    source: &[f32],
    out: GridMut,
) {
    let (cols, height) = (matrix.tensor.cols, matrix.tensor.rows / heads);
    let (from, to) = (source.len() / out.rows() / heads, out.cols() / heads);
    let tiles = out.strips(|_| to).flat_map(|(col, strip)| {
        strip.bands(TILE_ROWS / 2).map(move |(row, out)| (col / to, row, out))
    });
    compute.pool.for_each(tiles, |(head, first, mut out)| {
        let Workspace { floats, blocks, .. } = &mut *compute.workspace();
        let (values, products) = floats.split_at_mut(out.rows() * cols);
        for (row, values) in (first..).zip(values.chunks_mut(cols)) {
            values.copy_from_slice(&source[(row * heads + head) * from..][..cols]);
        }
        let blocks = &mut blocks[..out.rows() * InputBlock::count(cols)];
        compute.round(values, cols, blocks);
        // A head may start inside a panel.
        let skipped = head * height % PANEL_ROWS;
        let products = &mut products[..out.rows() * (skipped + height)];
        compute.kernels.matmul(
            matrix.starting_at(head * height - skipped),
            Inputs::new(values, blocks, cols),
            GridMut::new(products, skipped + height),
        );
        for (row, products) in products.chunks(skipped + height).enumerate() {
            out.row(row)[..height].copy_from_slice(&products[skipped..]);
        }
    });
}
