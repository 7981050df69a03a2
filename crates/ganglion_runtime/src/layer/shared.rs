//! The shared expert, which every row passes through while the routed ones are being read.

use bevy_ecs::prelude::*;
use ganglion_kernels::Matrix;
use ganglion_model::Part;

use crate::world::{BAND_ROWS, Beside, Compute, Normed, Residual, Step, layer_span};

/// Leaves the shared expert's output in [`Beside::output`], for the merge.
pub(crate) fn compute_shared(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    normed: Res<Normed>,
    beside: ResMut<Beside>,
) -> Result {
    let (layer, rows, beside) = (step.layer()?, step.batch.rows(), beside.into_inner());
    let Some(neurons) = layer.spec.ffn.shared else { return Ok(()) };
    let _span = layer_span!(compute, "shared", step);
    let architecture = &step.model()?.architecture;
    let (hidden, epsilon) = (architecture.hidden, architecture.norm_eps);

    let has_norm = layer.has(Part::SharedNorm);
    if has_norm {
        let (source, norm) = (residual.0.rows(rows, hidden), layer.vector(Part::SharedNorm));
        compute.normalize_all(source, norm, epsilon, &mut beside.input);
    }
    let inputs = if has_norm { &beside.input } else { &normed.0 }.inputs(rows, hidden);
    compute.multiply([
        (step.weight(Part::SharedGate)?, inputs, beside.gates.values.grid(rows, neurons)),
        (step.weight(Part::SharedUp)?, inputs, beside.ups.grid(rows, neurons)),
    ]);
    finish_network(&step, &compute, step.weight(Part::SharedDown)?, beside)?;

    let inputs = if has_norm { &beside.input } else { &normed.0 }.values.rows(rows, hidden);
    let bands = (beside.output.rows_mut(rows, hidden).chunks_mut(BAND_ROWS * hidden))
        .zip(inputs.chunks(BAND_ROWS * hidden));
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
    down: Matrix,
    Beside { gates, ups, output, .. }: &mut Beside,
) -> Result {
    let (rows, neurons) = (step.batch.rows(), down.cols());
    let (hidden, activation) =
        (step.model()?.architecture.hidden, step.layer()?.spec.ffn.activation);
    let ups = ups.rows(rows, neurons).chunks(BAND_ROWS * neurons);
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
