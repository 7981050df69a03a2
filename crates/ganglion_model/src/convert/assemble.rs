//! Writes a pack from weights that a program supplies. They can be requested in any order, so each byte is
//! written only once.

use std::path::Path;

use ganglion_kernels::to_bundle_row;

use super::{
    Conversion,
    arrange::lay_out,
    encoder::Encoder,
    inventory::Inventory,
    panels::PanelWriter,
    pieces::{Matrix, Piece},
    pipeline::{Load, Pipeline, sized},
    write_pack,
    writer::PackWriter,
};
use crate::{
    Architecture, Bundle, Cluster, Error, Layout, Manifest, MatrixId, Pack, Part, Result,
    TextFiles, Weights, pack::panel_checksums, part::Presence, validate,
};

/// Writes a pack of `weights` to `path`, which is replaced only once the pack is complete.
///
/// Weights keep their formats, except that floats are converted if [`Conversion::quant`] is set.
pub fn assemble(
    architecture: &Architecture,
    text: &TextFiles,
    weights: &dyn Weights,
    path: &Path,
    conversion: Conversion,
) -> Result<Pack> {
    let name = &path.display().to_string();
    let refuse = |problem| Error::unsupported(name, problem, "Correct the inputs to `assemble`");
    validate::architecture(architecture).and_then(|()| validate::text(text)).map_err(refuse)?;
    if text.contains_key(panel_checksums::NAME) {
        return Err(refuse(format!("no text file may be called {}", panel_checksums::NAME)));
    }
    let mut manifest = lay_out(&Inventory {
        name,
        model: architecture,
        stored: &|slot| weights.format(MatrixId { part: slot.part, layer: slot.layer, expert: 0 }),
        tied: false,
        down_by_neuron: true,
        quant: conversion.quant,
    })?;
    for (index, layer) in manifest.layout.layers.iter_mut().enumerate() {
        let firing = |c: &Cluster| weights.firing(index, c.expert, c.neuron_range());
        layer.firing = layer.clusters.iter().map(firing).collect::<Option<_>>().unwrap_or_default();
    }
    validate::manifest(&manifest, u64::MAX).map_err(refuse)?;
    let matrices = list(architecture, &manifest.layout, weights).map_err(refuse)?;

    write_pack(path, manifest, conversion, |Manifest { layout, .. }, pack, conversion| {
        text.iter().try_for_each(|(name, bytes)| pack.write_text(name, bytes))?;
        write_weights(weights, &matrices, layout, pack, conversion)
    })
}

/// Every matrix that has a place in the pack, by layer, then by part, then by expert.
fn list(
    model: &Architecture,
    layout: &Layout,
    weights: &dyn Weights,
) -> Result<Vec<(MatrixId, Matrix)>, String> {
    let mut matrices = Vec::new();
    for (layer, spec) in model.layers.iter().enumerate() {
        let parts = Part::ALL.iter().filter(|part| layer == 0 || part.is_in_layer());
        for &part in parts.filter(|part| part.of(layer).presence(model) != Presence::Never) {
            let slot = part.of(layer);
            let Some(from) = weights.format(MatrixId { part, layer, expert: 0 }) else { continue };
            let mut shape = slot.shape(model);
            if part == Part::Down && spec.ffn.activation.is_sparse() {
                shape = shape.transposed();
            }
            if !shape.cols.is_multiple_of(from.block_len()) {
                return Err(format!("{slot} has rows that split a block of {from}"));
            }
            for expert in 0..shape.experts {
                let id = MatrixId { part, layer, expert };
                if weights.format(id) != Some(from) {
                    return Err(format!("{slot} is not in {from} for expert {expert}"));
                }
                matrices.extend(Matrix::new(layout, slot, expert, shape, from).map(|it| (id, it)));
            }
        }
    }
    Ok(matrices)
}

fn write_weights(
    weights: &dyn Weights,
    matrices: &[(MatrixId, Matrix)],
    layout: &Layout,
    pack: &PackWriter,
    conversion: Conversion,
) -> Result<()> {
    let total = matrices.iter().map(|(_, matrix)| matrix.bytes()).sum();
    let mut pipeline = Pipeline::start(pack.file, conversion, total)?;
    let read = |id, Piece { matrix, rows }: &Piece, source: &mut Vec<u8>| {
        let len = rows.len() * matrix.from.row_bytes(matrix.cols);
        weights.read(id, rows.clone(), sized(source, len)).map(|()| len as u64)
    };

    let (mut bundled, whole): (Vec<_>, Vec<_>) =
        matrices.iter().partition(|(_, matrix)| matrix.bundle_row.is_some());
    let load = Matrix::load(whole.iter().map(|(_, matrix)| matrix));
    let pieces = whole.iter().flat_map(|(id, matrix)| matrix.pieces().map(|piece| (*id, piece)));
    pipeline.each(load, pieces, |(source, panels): &mut (_, PanelWriter), (id, piece)| {
        let done = read(id, &piece, source)?;
        panels.write(&piece, source, layout, pack).map(|()| done)
    })?;

    bundled.sort_by_key(|(id, _)| (id.layer, id.expert));
    let experts = bundled.chunk_by(|(a, _), (b, _)| (a.layer, a.expert) == (b.layer, b.expert));
    let clusters = experts.flat_map(|three| {
        let MatrixId { layer, expert, .. } = three[0].0;
        let clusters = layout.layers[layer].clusters_of(expert).iter();
        clusters.filter_map(move |cluster| Some((three, cluster, cluster.bundle()?)))
    });
    let load = Load::of_clusters(layout.bundled().map(|(cluster, _)| cluster));
    pipeline.each(load, clusters, |buffers: &mut (_, Encoder, _), (three, cluster, bundle)| {
        let (source, encoder, bundles) = buffers;
        let (bundles, mut done) = (sized(bundles, cluster.extent.len as usize), 0);
        for (id, matrix) in three {
            // A few rows at a time, since floats are many times the size of their bundle rows.
            let neurons = cluster.neuron_range().step_by(matrix.piece_rows());
            for (first, out) in
                neurons.zip(bundles.chunks_mut(matrix.piece_rows() * bundle.bytes()))
            {
                let rows = first..first + out.len() / bundle.bytes();
                done += read(*id, &Piece { matrix, rows }, source)?;
                fill(bundle, matrix, encoder.encode(matrix, source), out);
            }
        }
        pack.write_bundles(cluster.extent, bundle, bundles).map(|()| done)
    })
}

/// Puts each of the `encoded` rows of `matrix` in a bundle.
fn fill(bundle: Bundle, matrix: &Matrix, encoded: &[u8], bundles: &mut [u8]) {
    let Some(row) = matrix.bundle_row else { return };
    let rows = encoded.chunks_exact(matrix.encoded_row_bytes());
    for (weights, out) in rows.zip(bundles.chunks_exact_mut(bundle.bytes())) {
        to_bundle_row(matrix.to, weights, &mut out[bundle.range(row)]);
    }
}
