//! Mistral: Llama with sliding-window attention. Mixtral adds a mixture of experts, and Ministral 3 adds
//! position-dependent query scaling. GGUF files of Mistral Small 3 use the same architecture name as
//! Ministral 3.

use serde_json::json;

use super::{
    Family, Names, Settings,
    decoder::{self, Variation},
    llama, rope,
    settings::Key,
};
use crate::{Architecture, Mixer, Part, Result, Temperature};

pub(super) const DENSE: Family = Family {
    name: Key("mistral", ""),
    defaults: || {
        json!({"intermediate_size": 14336, "num_key_value_heads": 8,
               "max_position_embeddings": 131_072, "sliding_window": 4096})
    },
    describe: |settings| describe(settings, Variation::default()),
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    name: Key("mixtral", ""),
    tensors: &[EXPERTS],
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"intermediate_size": 14336, "num_key_value_heads": 8,
               "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6})
    },
    describe: |settings| describe(settings, Variation::routed(settings)?),
    ..llama::FAMILY
};

pub(super) const MINISTRAL3: Family = Family {
    name: Key("ministral3", "mistral3"),
    defaults: || {
        json!({"vocab_size": 131_072, "intermediate_size": 14336, "num_hidden_layers": 34,
               "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144,
               "rms_norm_eps": 1e-5, "rope_parameters": {
                   "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
                   "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
                   "llama_4_scaling_beta": 0.1}})
    },
    describe: describe_ministral3,
    ..llama::FAMILY
};

pub(super) const EXPERTS: Names = &[
    ("block_sparse_moe.gate.weight", &[Part::Router]),
    ("block_sparse_moe.experts.*.w1.weight", &[Part::Gate]),
    ("block_sparse_moe.experts.*.w3.weight", &[Part::Up]),
    ("block_sparse_moe.experts.*.w2.weight", &[Part::Down]),
];

pub(super) fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    let mut model = decoder::describe(&settings.without(&[decoder::WINDOW]), variation)?;
    decoder::slide(&mut model, settings, |_| true)?;
    Ok(model)
}

fn describe_ministral3(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[decoder::EXPERTS])?;
    let plain = settings.without(&[decoder::TEMPERATURE, rope::LOG_MULTIPLIER]);
    let mut model = describe(&plain, Variation::default())?;
    let all_dims = settings.factor(rope::LOG_MULTIPLIER)?.unwrap_or(0.0);
    model.ropes[0].magnitude /= rope::mscale(settings, all_dims)? as f32;

    let rope = rope::rope_settings(settings)?;
    let rate = rope.factor(Key("llama_4_scaling_beta", decoder::TEMPERATURE.1))?;
    let period = rope.size(rope::ORIGINAL_CONTEXT)?.unwrap_or(model.context);
    for layer in &mut model.layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.temperature = rate.map(|rate| Temperature { rate: rate as f32, period });
        }
    }
    Ok(model)
}
