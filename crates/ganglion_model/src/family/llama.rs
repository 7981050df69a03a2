//! Llama, and the models that share its code, such as SmolLM2 and ReluLLaMA. GGUF files call Mistral
//! and Mixtral `llama` too.

use serde_json::Value;

use super::{
    Dialect, Family, Form, Settings,
    decoder::{self, Variation},
    settings::Key,
};
use crate::{Activation, Architecture, Result};

pub(super) const FAMILY: Family = Family {
    name: Key("llama", "llama"),
    gguf_pairs_adjacent: true,
    tensors: &[],
    options: |_, _| Ok(None),
    splits_layers: false,
    form: |_, _| Form::default(),
    aliases: &[],
    defaults: || Value::Null,
    describe,
    predictors: |_| Ok(None),
};

pub(super) fn describe(settings: &Settings) -> Result<Architecture> {
    if settings.dialect == Dialect::Gguf && settings.size(decoder::EXPERTS)? > Some(0) {
        return decoder::describe(settings, Variation::routed(settings)?);
    }
    settings.refuse(&[decoder::EXPERTS])?;
    let activation =
        (settings.text(Key("hidden_act", ""))? == Some("relu")).then_some(Activation::Relu);
    decoder::describe(settings, Variation { activation, ..Variation::default() })
}
