//! Bamboo: Mistral with dReLU. TurboSparse-Mistral is the same, with a predictor in each layer.

use super::{
    Family, Predictors, Settings,
    decoder::{self, Variation},
    mistral,
    settings::Key,
};
use crate::{Activation, Architecture, Part, PredictorInput, Result};

pub(super) const FAMILY: Family = Family {
    name: Key("bamboo", ""),
    tensors: &[&[
        ("mlp.predictor.fc1.weight", &[Part::PredictorFirst]),
        ("mlp.predictor.fc2.weight", &[Part::PredictorSecond]),
    ]],
    describe: |settings| describe(settings, Variation::default()),
    // The reference rounds the sigmoid of a score, and a half rounds to zero.
    predictors: |_| {
        Ok(Some(Predictors { input: PredictorInput::Residual, threshold: 0.0, required: false }))
    },
    ..mistral::DENSE
};

pub(super) fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    // The up product passes through it too, which an `Activation` can say of ReLU alone.
    settings.text(decoder::ACTIVATION)?.ok_or_else(|| settings.lacks(decoder::ACTIVATION))?;
    settings.only(decoder::ACTIVATION, |name| name == "relu")?;
    mistral::describe(settings, Variation { activation: Some(Activation::DoubleRelu), ..variation })
}
