//! Predict: which clusters each row needs.

use bevy_ecs::prelude::*;

use crate::world::{Choice, Compute, LayerId, Normed, Routes, Step, choose_experts};

/// Sends each row to the experts that the router chooses or, in a dense layer, to the only one.
pub(crate) fn route(
    step: Step,
    compute: Res<Compute>,
    normed: Res<Normed>,
    mut routes: ResMut<Routes>,
    mut choices: Local<Vec<Choice>>,
) -> Result {
    let _span = compute.recorder.span("predict", step.args());
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let experts = layer.experts.len();
    choices.clear();
    if let (Some(routing), Some(router)) = (layer.spec.ffn.routing, layer.router) {
        compute.multiply([(
            step.matrix(router)?,
            normed.0.inputs(rows, router.cols),
            routes.scores.grid(rows, experts),
        )]);
        let scores = routes.scores.rows(rows, experts);
        for row in live_rows(&step, step.layer_id())? {
            choose_experts(
                routing,
                row,
                &scores[row as usize * experts..][..experts],
                &mut choices,
            );
        }
    } else {
        choices.extend(live_rows(&step, step.layer_id())?.map(|row| Choice {
            expert: 0,
            row,
            weight: 1.0,
        }));
    }
    routes.set(experts, &choices);
    Ok(())
}

/// The rows whose output from `layer` is used. After the last layer only logits are.
pub(crate) fn live_rows<'a>(
    step: &'a Step,
    layer: LayerId,
) -> Result<impl Iterator<Item = u32> + 'a> {
    let last = layer.0 + 1 == step.model()?.layers.len();
    let (all, outputs) =
        if last { (0, &step.batch.outputs[..]) } else { (step.batch.rows() as u32, &[][..]) };
    Ok((0..all).chain(outputs.iter().copied()))
}
