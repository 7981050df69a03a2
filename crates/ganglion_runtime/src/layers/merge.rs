//! Merge: the end of a layer, where the parallel branches of the schedule join.

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_model::Part;

use super::shared::finish_network;
use crate::{
    compute::{BAND_ROWS, Compute},
    error::Error,
    queues::{Awaited, DenseWork, SparseWork},
    step::{Fault, Heads, Residual, SharedExpert, Sums},
    weights::{Step, layer_span},
};

/// Adds the sum of the clusters' outputs to the residual stream. The step fails if any cluster was not
/// computed, which can happen if a policy removes or skips systems.
pub(crate) fn merge(
    step: Step,
    compute: Res<Compute>,
    fault: Res<Fault>,
    cpu: Single<(&mut DenseWork, &mut SparseWork, &mut Awaited)>,
    sums: ResMut<Sums>,
    shared: Res<SharedExpert>,
    mut heads: ResMut<Heads>,
    mut residual: ResMut<Residual>,
) -> Result {
    let _span = layer_span!(compute, "merge", step);
    let (mut dense, mut sparse, mut awaited) = cpu.into_inner();
    let left = dense.work.clusters.drain(..).len() + sparse.work.clusters.drain(..).len();
    let left = left + sparse.cold_hits.drain(..).len() + awaited.clusters.drain(..).len();
    if !mem::take(&mut awaited.dispatched) | mem::take(&mut awaited.neurons) | (left > 0) {
        fault.raise(Error::Policy(
            "some of a layer's clusters or neurons were never computed".into(),
        ));
    }
    if step.batch.on_gpu().merge {
        return Ok(());
    }
    let (architecture, layer, sums) = (&step.model()?.architecture, step.layer()?, &*sums);
    let (rows, hidden, kernels) = (step.batch.rows(), architecture.hidden, compute.kernels);
    let shared = shared.output.rows(layer.spec.ffn.shared.map_or(0, |_| rows), hidden);
    let norms = [Part::PostExpertsNorm, Part::PostFfnNorm].map(|norm| layer.vector(norm));
    let is_plain = shared.is_empty() && norms.iter().all(|norm| norm.is_empty());
    let bands = residual.0.bands_mut(rows, hidden).zip(heads.output.bands_mut(rows, hidden));
    compute.pool.for_each(bands.enumerate(), |(band, (residual, output))| {
        if is_plain {
            return sums.drain(kernels, band, architecture.residual_scale, residual);
        }
        output.fill(0.0);
        sums.drain(kernels, band, 1.0, output);
        compute.renormalize(output, norms[0], architecture.norm_eps);
        kernels.add_scaled(
            output,
            shared.get(band * BAND_ROWS * hidden..).unwrap_or_default(),
            1.0,
        );
        compute.renormalize(output, norms[1], architecture.norm_eps);
        kernels.add_scaled(residual, output, architecture.residual_scale);
    });
    Ok(())
}

/// Takes in the layer's own embedding and applies its scale, in a model that has those.
pub(crate) fn finish_layer(
    step: Step,
    compute: Res<Compute>,
    shared: ResMut<SharedExpert>,
    mut residual: ResMut<Residual>,
) -> Result {
    let (architecture, layer, rows) =
        (&step.model()?.architecture, step.layer()?, step.batch.rows());
    let (hidden, shared) = (architecture.hidden, shared.into_inner());
    let residual = residual.0.rows_mut(rows, hidden);
    if let Some(width) = architecture.layer_embedding {
        let _span = layer_span!(compute, "embed layer", step);
        compute.round_all(residual, hidden, &mut shared.input);
        compute.multiply([(
            step.weight(Part::EmbeddingGate)?,
            shared.input.inputs(rows, hidden),
            shared.gates.values.grid(rows, width),
        )]);
        for (row, up) in shared.ups.rows_mut(rows, width).chunks_mut(width).enumerate() {
            let index = row * architecture.layers.len() + step.batch.layer;
            up.copy_from_slice(shared.embeddings.row(index, width));
        }
        finish_network(&step, &compute, step.weight(Part::EmbeddingOutput)?, shared)?;
        let output = shared.output.rows_mut(rows, hidden);
        compute.renormalize(output, layer.vector(Part::PostEmbeddingNorm), architecture.norm_eps);
        compute.kernels.add_scaled(residual, output, 1.0);
    }
    if let &[scale] = layer.vector(Part::LayerScale)
        && !step.batch.on_gpu().merge
    {
        residual.iter_mut().for_each(|value| *value *= scale);
    }
    Ok(())
}
