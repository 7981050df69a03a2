//! Granite: Llama with four multipliers, dense or with a mixture of experts. Granite 4 adds a shared
//! expert, and has Mamba-2 in most layers.

use serde_json::json;

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, Variation},
    llama, mamba, rope,
    settings::Key,
};
use crate::{Architecture, Mixer, Part, Result};

pub(super) const DENSE: Family = Family {
    name: Key("granite", "granite"),
    describe: |settings| match settings.dialect {
        Dialect::Transformers => describe(settings, Variation::default()),
        // The converter's files of Granite 4's dense models state a shared expert.
        Dialect::Gguf => describe_shared(settings),
    },
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    name: Key("granitemoe", "granitemoe"),
    tensors: &[EXPERTS],
    describe: |settings| match settings.dialect {
        Dialect::Transformers => describe(settings, Variation::routed(settings)?),
        Dialect::Gguf => describe_shared(settings),
    },
    ..llama::FAMILY
};

pub(super) const SHARED_MIXTURE: Family = Family {
    name: Key("granitemoeshared", ""),
    defaults: || json!({"num_local_experts": 8}),
    describe: describe_shared,
    ..MIXTURE
};

pub(super) const HYBRID: Family = Family {
    name: Key("granitemoehybrid", "granitehybrid"),
    tensors: &[EXPERTS, mamba::tensors!("mamba"), mamba::TENSORS],
    options: mamba::options,
    form: mamba::form,
    defaults: || json!({"num_local_experts": 8, "shared_intermediate_size": 1024, "mamba_conv_bias": true}),
    describe: describe_hybrid,
    ..llama::FAMILY
};

const EXPERTS: Names = &[
    ("block_sparse_moe.router.layer.weight", &[Part::Router]),
    ("block_sparse_moe.input_linear.weight", &[Part::Gate, Part::Up]),
    ("block_sparse_moe.output_linear.weight", &[Part::Down]),
    // The same three, as `transformers` 5 has them.
    ("block_sparse_moe.router.weight", &[Part::Router]),
    ("block_sparse_moe.experts.gate_up_proj", &[Part::Gate, Part::Up]),
    ("block_sparse_moe.experts.down_proj", &[Part::Down]),
    ("shared_mlp.input_linear.weight", &[Part::SharedGate, Part::SharedUp]),
    ("shared_mlp.output_linear.weight", &[Part::SharedDown]),
    ("shared_mlp.input_linear.weight", &[Part::Gate, Part::Up]),
    ("shared_mlp.output_linear.weight", &[Part::Down]),
];

fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    // Where it is not set, `transformers` takes 1 and llama.cpp takes Llama's.
    let attention_scale = (settings.factor(Key("attention_multiplier", "attention.scale"))?)
        .or((settings.dialect == Dialect::Transformers).then_some(1.0));
    let factor = |key| settings.factor(key).map(|factor| factor.unwrap_or(1.0));
    let mut model = Architecture {
        embedding_scale: factor(Key("embedding_multiplier", "embedding_scale"))? as f32,
        residual_scale: factor(Key("residual_multiplier", "residual_scale"))? as f32,
        logit_scale: factor(Key("logits_scaling", "logit_scale"))?.recip() as f32,
        ..decoder::describe(settings, Variation { attention_scale, ..variation })?
    };
    // In Granite's GGUF files, this turns RoPE off.
    if settings.flag(Key("", "rope.scaling.finetuned"))? == Some(false) {
        model.ropes = vec![rope::still()];
    }
    Ok(model)
}

/// Without routed experts, a checkpoint's shared one is the whole network.
fn describe_shared(settings: &Settings) -> Result<Architecture> {
    let key = Key(decoder::GRANITE_SHARED.0, decoder::SHARED.1);
    let shared = settings.size(key)?.filter(|&neurons| neurons > 0);
    let is_routed = settings.size(decoder::EXPERTS)? > Some(0);
    let variation = if is_routed { Variation::routed(settings)? } else { Variation::default() };
    let mut model = describe(&settings.without(&[key]), variation)?;
    for layer in &mut model.layers {
        match shared {
            Some(_) if is_routed => layer.ffn.shared = shared,
            Some(neurons) => layer.ffn.neurons = neurons,
            None => {}
        }
    }
    Ok(model)
}

fn describe_hybrid(settings: &Settings) -> Result<Architecture> {
    let mut model = describe_shared(settings)?;
    let is_gguf = settings.dialect == Dialect::Gguf;
    if !is_gguf && settings.text(Key("position_embedding_type", ""))? != Some("rope") {
        model.ropes = vec![rope::still()];
    }
    let expansion = settings.size(Key("mamba_expand", ""))?.unwrap_or(2);
    let mamba = mamba::describe(settings, |_| expansion.saturating_mul(model.hidden))?;
    // GGUF gives such a layer no KV heads.
    let usual = |layer: usize| {
        !is_gguf || model.layers[layer].mixer.attention().is_some_and(|it| it.kv_heads == 0)
    };
    let (key, count) = (Key("layer_types", ""), model.layers.len());
    let kinds = settings.layers_of_kind(key, "linear_attention", count, usual)?;
    for (layer, _) in model.layers.iter_mut().zip(kinds).filter(|&(_, is)| is) {
        layer.mixer = Mixer::Mamba(mamba);
    }
    Ok(model)
}
