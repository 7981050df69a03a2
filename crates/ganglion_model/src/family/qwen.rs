//! Qwen2 is Llama with biases on Q, K and V, and Qwen3 has norms on Q and K instead. Each has dense and MoE
//! variants, and Qwen2's MoE models have a shared expert.

use serde_json::json;

use super::{
    Family, Names, Settings,
    decoder::{self, Variation},
    llama, names,
    settings::Key,
};
use crate::{Architecture, Part, Result};

pub(super) const QWEN2: Family = Family {
    name: Key("qwen2", "qwen2"),
    gguf_pairs_adjacent: false,
    tensors: &[names::QKV_BIASES],
    defaults: || {
        json!({"vocab_size": 151_936, "intermediate_size": 22016, "num_key_value_heads": 32,
               "max_position_embeddings": 32768, "sliding_window": 4096})
    },
    describe: |settings| describe(settings, |layer, bound| layer >= bound),
    ..llama::FAMILY
};

pub(super) const QWEN3: Family = Family {
    name: Key("qwen3", "qwen3"),
    tensors: &[names::QK_NORMS],
    defaults: || {
        json!({"vocab_size": 151_936, "intermediate_size": 22016, "num_key_value_heads": 32,
               "max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128})
    },
    ..QWEN2
};

pub(super) const QWEN2_MIXTURE: Family = Family {
    name: Key("qwen2_moe", "qwen2moe"),
    tensors: &[names::QKV_BIASES, SHARED_EXPERT],
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 5632,
               "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
               "max_position_embeddings": 32768, "sliding_window": 4096, "moe_intermediate_size": 1408,
               "shared_expert_intermediate_size": 5632, "num_local_experts": 60,
               "num_experts_per_tok": 4, "norm_topk_prob": false, "expert_weights_norm": false})
    },
    describe: |settings| {
        settings.only(Key("qkv_bias", ""), |biased| biased == true)?;
        let slides = |layer, bound| layer % 2 == 0 && layer < bound;
        route(describe(&settings.without(&[decoder::SHARED]), slides)?, settings, true)
    },
    ..QWEN2
};

pub(super) const QWEN3_MIXTURE: Family = Family {
    name: Key("qwen3_moe", "qwen3moe"),
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144,
               "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
               "sliding_window": 4096, "moe_intermediate_size": 768, "num_local_experts": 128,
               "num_experts_per_tok": 8, "norm_topk_prob": false})
    },
    describe: |settings| route(describe(settings, |_, _| true)?, settings, false),
    ..QWEN3
};

pub(super) const SHARED_EXPERT: Names = &[
    ("mlp.shared_expert.gate_proj.weight", &[Part::SharedGate]),
    ("mlp.shared_expert.up_proj.weight", &[Part::SharedUp]),
    ("mlp.shared_expert.down_proj.weight", &[Part::SharedDown]),
    ("mlp.shared_expert_gate.weight", &[Part::SharedWeight]),
    ("ffn_gate_inp_shexp.weight", &[Part::SharedWeight]),
];

/// `slides` says of a layer, given `max_window_layers`, whether it has the window if any has.
fn describe(settings: &Settings, slides: fn(usize, usize) -> bool) -> Result<Architecture> {
    let mut model = decoder::describe(&settings.without(&[decoder::WINDOW]), Variation::default())?;
    if settings.flag(Key("use_sliding_window", ""))? == Some(true) {
        let bound = settings.size(Key("max_window_layers", ""))?.unwrap_or(28);
        decoder::slide(&mut model, settings, |layer| slides(layer, bound))?;
    }
    Ok(model)
}

/// Turns every layer that is not configured as dense into a MoE layer.
pub(super) fn route(
    mut model: Architecture,
    settings: &Settings,
    is_shared: bool,
) -> Result<Architecture> {
    let step = settings.size(Key("decoder_sparse_step", ""))?.unwrap_or(1);
    let dense = settings.sizes(Key("mlp_only_layers", ""))?.unwrap_or_default();
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(step) && !dense.contains(&index) {
            layer.ffn = decoder::mixture(settings, index, layer.ffn, is_shared)?;
        }
    }
    Ok(model)
}
