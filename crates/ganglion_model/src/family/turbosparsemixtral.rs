//! TurboSparse-Mixtral: Bamboo with a mixture of experts, each of which has a predictor.

use super::{Family, Predictors, bamboo, decoder::Variation, mistral, settings::Key};
use crate::{Part, PredictorInput};

pub(super) const FAMILY: Family = Family {
    name: Key("turbosparsemixtral", ""),
    tensors: &[
        mistral::EXPERTS,
        &[
            ("block_sparse_moe.experts.*.predictor.fc1.weight", &[Part::PredictorFirst]),
            ("block_sparse_moe.experts.*.predictor.fc2.weight", &[Part::PredictorSecond]),
        ],
    ],
    describe: |settings| bamboo::describe(settings, Variation::routed(settings)?),
    predictors: |_| {
        Ok(Some(Predictors { input: PredictorInput::Normed, threshold: 0.0, required: true }))
    },
    ..mistral::MIXTURE
};
