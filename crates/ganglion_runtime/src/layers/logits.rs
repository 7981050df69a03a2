//! Logits: from the residual stream to a score for every token.

use bevy_ecs::prelude::*;
use ganglion_model::{Architecture, Part};
use ganglion_trace::span;

use crate::{
    compute::{Compute, SlicedMatrix},
    step::{Batch, Logits, Normed, Residual},
    weights::fixed::FixedReads,
};

pub(super) fn score_vocabulary(
    batch: Res<Batch>,
    compute: Res<Compute>,
    residual: Res<Residual>,
    mut reads: FixedReads,
    mut normed: ResMut<Normed>,
    mut logits: ResMut<Logits>,
) -> Result {
    // A GPU leaves only the scale and the cap to apply.
    let (model, outputs) =
        (reads.models.get(batch.model)?, if batch.gpu_logits { 0 } else { batch.outputs.len() });
    let _span = span!(compute.recorder, "logits", rows = outputs);
    let Architecture { hidden, vocab, norm_eps, logit_scale, logit_cap, .. } = model.architecture;
    let head = model.architecture.head_layer().filter(|_| batch.is_head);
    let norm = head.map_or(&*model.final_norm, |head| model.layers[head].vector(Part::HeadNorm));
    for (&row, (values, blocks)) in batch.outputs.iter().zip(normed.0.bands(outputs, hidden, 1)) {
        values.copy_from_slice(residual.0.row(row as usize, hidden));
        compute.renormalize(values, norm, norm_eps);
        compute.round(values, hidden, blocks);
    }
    reads.io.of(batch.model)?.counters.weight_bytes +=
        head.map_or(model.fixed_bytes, |_| model.output.tensor.bytes());

    // An output matrix that streams is computed a stage at a time, and otherwise all at once.
    let (output, segment, mut stage) = (model.output, model.fixed, 1 + model.layers.len());
    let (mut left, mut done) = (logits.0.grid(outputs, vocab), 0);
    while outputs > 0 && left.cols() > 0 && reads.wait(batch.model, stage)? {
        let fixed = reads.segments.get(segment)?;
        let slices =
            if fixed.is_whole { output.slices() } else { fixed.stages[stage].clone() }.len();
        let matrix = SlicedMatrix::new(&output, &fixed.leases).skip_slices(done);
        let out = left.take_cols(slices * output.slice_rows);
        compute.multiply([(matrix, normed.0.inputs(outputs, hidden), out)]);
        (stage, done) = (stage + 1, done + slices);
    }

    let logits = logits.0.rows_mut(batch.outputs.len(), vocab);
    if logit_scale != 1.0 {
        logits.iter_mut().for_each(|logit| *logit *= logit_scale);
    }
    logit_cap.into_iter().for_each(|cap| compute.kernels.soft_cap(logits, cap));
    Ok(())
}
