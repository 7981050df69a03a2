//! Logits: from the residual stream to a score for every token.

use bevy_ecs::prelude::*;
use ganglion_trace::span;

use crate::{
    Counters,
    world::{Compute, Logits, Normed, Residual, Step},
};

pub(crate) fn score_vocabulary(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    mut normed: ResMut<Normed>,
    mut logits: ResMut<Logits>,
    mut counters: Query<&mut Counters>,
) -> Result {
    let (model, outputs) = (step.model()?, &step.batch.outputs);
    let _span = span!(compute.recorder, "logits", rows = outputs.len());
    let (architecture, hidden) = (&model.architecture, model.architecture.hidden);
    let residual = residual.0.rows(step.batch.rows(), hidden);
    for (&row, band) in outputs.iter().zip(normed.0.bands(outputs.len(), hidden, 1)) {
        compute.normalize(
            &residual[row as usize * hidden..][..hidden],
            &model.final_norm,
            architecture.norm_eps,
            band,
        );
    }
    let inputs = normed.0.inputs(outputs.len(), hidden);
    compute.multiply([(
        step.matrix(model.output)?,
        inputs,
        logits.0.grid(outputs.len(), architecture.vocab),
    )]);
    if architecture.logit_scale != 1.0 {
        logits
            .0
            .rows_mut(outputs.len(), architecture.vocab)
            .iter_mut()
            .for_each(|logit| *logit *= architecture.logit_scale);
    }
    if let Some(cap) = architecture.logit_cap {
        compute.kernels.soft_cap(logits.0.rows_mut(outputs.len(), architecture.vocab), cap);
    }
    counters.get_mut(step.batch.model)?.weight_bytes += model.fixed_bytes;
    Ok(())
}
