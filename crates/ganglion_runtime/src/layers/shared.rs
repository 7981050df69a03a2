//! The shared expert, which every row passes through while the routed ones are being read.

use bevy_ecs::prelude::*;
use ganglion_model::Part;

use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix},
    step::{Normed, Residual, SharedExpert},
    weights::{Step, layer_span},
};

/// Leaves the shared expert's output in [`SharedExpert::output`], for the merge.
pub(crate) fn compute_shared(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    normed: Res<Normed>,
    shared: ResMut<SharedExpert>,
) -> Result {
    let (layer, rows, shared) = (step.layer()?, step.batch.rows(), shared.into_inner());
    let Some(neurons) = layer.spec.ffn.shared else { return Ok(()) };
    if step.only_caches()? || step.batch.on_gpu().merge {
        return Ok(());
    }
    let _span = layer_span!(compute, "shared", step);
    let architecture = &step.model()?.architecture;
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);

    let has_norm = layer.has(Part::SharedNorm);
    if has_norm {
        let (source, norm) = (residual.0.rows(rows, hidden), layer.vector(Part::SharedNorm));
        compute.normalize_all(source, norm, epsilon, &mut shared.input);
    }
    let inputs = if has_norm { &shared.input } else { &normed.0 }.inputs(rows, hidden);
    let gate = layer.has(Part::SharedGate).then(|| step.weight(Part::SharedGate)).transpose()?;
    let gates = gate.map(|gate| (gate, inputs, shared.gates.values.grid(rows, neurons)));
    compute.multiply(gates.into_iter().chain([(
        step.weight(Part::SharedUp)?,
        inputs,
        shared.ups.grid(rows, neurons),
    )]));
    finish_network(&step, &compute, step.weight(Part::SharedDown)?, shared)?;

    let inputs = if has_norm { &shared.input } else { &normed.0 }.values.rows(rows, hidden);
    let bands = shared.output.bands_mut(rows, hidden).zip(inputs.chunks(BAND_ROWS * hidden));
    compute.pool.for_each(bands, |(outputs, inputs)| {
        if let router @ [_, ..] = layer.vector(Part::SharedWeight) {
            for (output, input) in outputs.chunks_mut(hidden).zip(inputs.chunks(hidden)) {
                let mut weight = [1.0];
                compute.kernels.gate(&mut weight, &[compute.kernels.dot(router, input)]);
                output.iter_mut().for_each(|value| *value *= weight[0]);
            }
        }
        compute.renormalize(outputs, layer.vector(Part::PostSharedNorm), epsilon);
    });
    Ok(())
}

/// `output = down · (activation(gates) * ups)`, with the layer's activation.
pub(super) fn finish_network(
    step: &Step,
    compute: &Compute,
    down: SlicedMatrix,
    SharedExpert { gates, ups, output, .. }: &mut SharedExpert,
) -> Result {
    let (rows, neurons) = (step.batch.rows(), down.tensor.cols);
    let (hidden, activation) =
        (step.model()?.architecture.hidden, step.layer()?.spec.ffn.activation);
    let ups = ups.bands(rows, neurons);
    compute.pool.for_each(
        gates.bands(rows, neurons, BAND_ROWS).zip(ups),
        |((gates, blocks), ups)| {
            compute.activate(activation, gates, ups);
            compute.round(gates, neurons, blocks);
        },
    );
    compute.multiply([(down, gates.inputs(rows, neurons), output.grid(rows, hidden))]);
    Ok(())
}
