//! Granite: Llama with four multipliers, dense or with a mixture of experts.

use super::{
    Dialect, Family, Settings,
    decoder::{self, Variation},
    llama,
    settings::Key,
};
use crate::{Architecture, Part, Result};

pub(super) const DENSE: Family = Family {
    name: Key("granite", "granite"),
    describe: |settings| describe(settings, Variation::default()),
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    name: Key("granitemoe", "granitemoe"),
    tensors: &[&[
        ("block_sparse_moe.router.layer.weight", &[Part::Router]),
        ("block_sparse_moe.input_linear.weight", &[Part::Gate, Part::Up]),
        ("block_sparse_moe.output_linear.weight", &[Part::Down]),
        // The same three, as `transformers` 5 has them.
        ("block_sparse_moe.router.weight", &[Part::Router]),
        ("block_sparse_moe.experts.gate_up_proj", &[Part::Gate, Part::Up]),
        ("block_sparse_moe.experts.down_proj", &[Part::Down]),
    ]],
    describe: |settings| describe(settings, Variation::routed(settings)?),
    ..llama::FAMILY
};

fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    // Where it is not set, `transformers` takes 1 and llama.cpp takes Llama's.
    let attention_scale = (settings.factor(Key("attention_multiplier", "attention.scale"))?)
        .or((settings.dialect == Dialect::Transformers).then_some(1.0));
    // In Granite's GGUF files, this turns RoPE off.
    settings.only(Key("", "rope.scaling.finetuned"), |rotates| rotates == true)?;
    let factor = |key| settings.factor(key).map(|factor| factor.unwrap_or(1.0));
    Ok(Architecture {
        embedding_scale: factor(Key("embedding_multiplier", "embedding_scale"))? as f32,
        residual_scale: factor(Key("residual_multiplier", "residual_scale"))? as f32,
        logit_scale: factor(Key("logits_scaling", "logit_scale"))?.recip() as f32,
        ..decoder::describe(settings, Variation { attention_scale, ..variation })?
    })
}
