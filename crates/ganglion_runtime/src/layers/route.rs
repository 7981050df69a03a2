//! Predict: which clusters each row needs.

use bevy_ecs::prelude::*;
use ganglion_model::Part;

use super::Router;
use crate::{
    compute::Compute,
    error::Error,
    step::{Choice, Fault, Heads, Normed, Residual, Routes},
    weights::{Step, layer_span},
};

/// The experts that a replacement for [`Stage::Predict`](crate::Stage) chooses for each row. It is empty at
/// the start of each layer.
///
/// Unlike other policy decisions, these change the model's output. A row may use up to as many distinct
/// experts as the router would choose. Any other choice fails the step's requests.
#[derive(Debug, Resource)]
pub struct Prediction(pub(crate) Vec<Choice>);

impl Prediction {
    /// Routes `row` through `expert`, whose output is multiplied by `weight`.
    pub fn choose(&mut self, row: usize, expert: usize, weight: f32) {
        let [row, expert] = [row, expert].map(|index| u32::try_from(index).unwrap_or(u32::MAX));
        self.0.push(Choice { row, expert, weight });
    }
}

/// Sends each row to the experts that the router chooses or, in a dense layer, to the only one.
pub(crate) fn route(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    normed: Res<Normed>,
    heads: ResMut<Heads>,
    routes: ResMut<Routes>,
) -> Result {
    let _span = layer_span!(compute, "predict", step);
    let (layer, rows, routes) = (step.layer()?, step.batch.rows(), routes.into_inner());
    let (experts, live) = (layer.spec.ffn.experts(), step.live_rows(step.batch.layer)?);
    routes.choices.clear();
    if let Some(router) = Router::of(layer).filter(|_| !step.batch.on_gpu().router) {
        let (architecture, kernels) = (&step.model()?.architecture, compute.kernels);
        let scratch = || heads.into_inner().output.rows_mut(rows, architecture.hidden);
        let inputs = router.inputs(kernels, architecture, (&residual, &normed), 0..rows, scratch);
        compute.multiply([(step.weight(Part::Router)?, inputs, routes.scores.grid(rows, experts))]);
        let scores = routes.scores.rows_mut(rows, experts);
        router.score(kernels, scores);
        for row in live {
            router.choose(row, &scores[row as usize * experts..][..experts], &mut routes.choices);
        }
    } else {
        routes.choices.extend(live.map(|row| Choice { expert: 0, row, weight: 1.0 }));
    }
    routes.sort(experts);
    Ok(())
}

/// Validates a replacement predictor's choices, and uses them instead of the router's.
pub(crate) fn adopt_prediction(
    step: Step,
    fault: Res<Fault>,
    mut prediction: ResMut<Prediction>,
    mut routes: ResMut<Routes>,
) -> Result {
    let (ffn, rows) = (step.layer()?.spec.ffn, step.batch.rows());
    let (experts, active) = (ffn.experts(), ffn.active());
    let proposed = &mut prediction.0;
    proposed.sort_by_key(|choice| choice.row);
    let is_possible = |row: &[Choice]| {
        let is_new = |at: usize| row[..at].iter().all(|other| other.expert != row[at].expert);
        (row[0].row as usize) < rows
            && row.len() <= active
            && (0..row.len()).all(|at| (row[at].expert as usize) < experts && is_new(at))
    };
    if let Some(row) = proposed.chunk_by(|a, b| a.row == b.row).find(|row| !is_possible(row)) {
        let chosen: Vec<_> = row.iter().map(|choice| choice.expert).collect();
        fault.raise(Error::Policy(format!(
            "the predictor chose experts {chosen:?} for row {} in layer {}, but the step has \
             {rows} rows, and each may use at most {active} distinct experts out of {experts}",
            row[0].row, step.batch.layer,
        )));
        proposed.clear();
    }
    // The router has left out the rows whose output is not used.
    proposed.retain(|choice| !routes.of_row(choice.row as usize).is_empty());
    routes.choices.clear();
    routes.choices.append(proposed);
    routes.sort(experts);
    Ok(())
}
