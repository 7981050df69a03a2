//! PowerInfer's GGUF files, in which an architecture's name implies its activation.
//!
//! They record no other: ProSparse runs there with a plain ReLU, and Bamboo without its window.

use serde_json::Value;

use super::{
    Family, Predictors, Settings,
    decoder::{self, Variation},
    llama,
    settings::Key,
};
use crate::{Activation, Architecture, Error, Part, PredictorInput, Result};

/// The one setting that does not start with the architecture's name.
pub(crate) const THRESHOLD: &str = "powerinfer.sparse_threshold";

pub(super) const FAMILIES: &[Family] = &[LLAMA, BAMBOO];

const LLAMA: Family = Family {
    tensors: &[&[
        ("ffn_down_t.weight", &[Part::Down]),
        ("fc1.weight", &[Part::PredictorFirst]),
        ("fc2.weight", &[Part::PredictorSecond]),
    ]],
    describe: |settings| describe(settings, Activation::Relu),
    predictors,
    ..llama::FAMILY
};

const BAMBOO: Family = Family {
    name: Key("bamboo", "bamboo"),
    describe: |settings| describe(settings, Activation::DoubleRelu),
    ..LLAMA
};

fn describe(settings: &Settings, activation: Activation) -> Result<Architecture> {
    settings.refuse(&[decoder::EXPERTS])?;
    settings.only(decoder::ACTIVATION, |name| name == "relu")?;
    decoder::describe(settings, Variation { activation: Some(activation), ..Variation::default() })
}

fn predictors(settings: &Settings) -> Result<Option<Predictors>> {
    // It is what JSON makes of NaN and the infinities.
    if settings.values.get(THRESHOLD).is_some_and(Value::is_null) {
        return Err(Error::damaged(&settings.file, format!("`{THRESHOLD}` is not finite")));
    }
    // PowerInfer computes a neuron whose score equals this.
    let least = settings.number(Key("", THRESHOLD))?.unwrap_or(0.0) as f32;
    let threshold = least.next_down();
    Ok(Some(Predictors { input: PredictorInput::Residual, threshold, required: true }))
}
