//! No setting says whether a model has predictors, or what their ranks are. Its tensors do.

use super::checkpoint::{Checkpoint, Entry};
use crate::{
    Error, Part, Predictor, Result,
    family::{Predictors, Purpose},
    validate,
};

/// Gives every layer a predictor, unless the family can do without and there is no trace of one.
pub(super) fn describe(
    checkpoint: &mut Checkpoint,
    Predictors { input, threshold, required }: Predictors,
    entries: &[(Option<Purpose>, &Entry)],
) -> Result<()> {
    let mut firsts = vec![None; checkpoint.architecture.layers.len()];
    let mut is_predicted = required;
    for (purpose, entry) in entries {
        let Some(Purpose { parts: [part], layer, .. }) = purpose else { continue };
        is_predicted |= matches!(part, Part::PredictorFirst | Part::PredictorSecond);
        if let (Part::PredictorFirst, Some(first)) = (part, firsts.get_mut(*layer)) {
            first.get_or_insert(entry);
        }
    }
    if !is_predicted {
        return Ok(());
    }
    for (layer, first) in firsts.into_iter().enumerate() {
        let first = first.ok_or_else(|| checkpoint.lacks(Part::PredictorFirst.of(layer)))?;
        let rows = first.dims.iter().nth_back(1).copied().unwrap_or(1);
        let rank = usize::try_from(rows).unwrap_or(usize::MAX);
        checkpoint.architecture.layers[layer].ffn.predictor =
            Some(Predictor { rank, input, threshold, trained: false });
    }
    validate::architecture(&checkpoint.architecture)
        .map_err(|problem| Error::damaged(&checkpoint.name, problem))
}
