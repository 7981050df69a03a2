//! LFM2: short convolutions between attention layers, in dense and MoE variants.

use serde_json::json;

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, Variation},
    llama, names,
    settings::Key,
};
use crate::{Architecture, Convolution, Mixer, Part, Result, Routing, Scoring};

pub(super) const DENSE: Family = Family {
    name: Key("lfm2", "lfm2"),
    gguf_pairs_adjacent: false,
    tensors: &[TENSORS, names::QK_NORMS],
    aliases: &[
        ("norm_eps", "rms_norm_eps"),
        ("tie_embedding", "tie_word_embeddings"),
        ("block_ff_dim", "intermediate_size"),
        decoder::EXPERTS_ALIAS,
    ],
    defaults: || {
        json!({"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
               "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rms_norm_eps": 1e-5,
               "tie_word_embeddings": true, "rope_theta": 1e6, "block_ffn_dim_multiplier": 1.0})
    },
    describe: |settings| narrow(describe(settings)?, settings),
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    name: Key("lfm2_moe", "lfm2moe"),
    defaults: || {
        json!({"vocab_size": 65536, "hidden_size": 2048, "intermediate_size": 7168,
               "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rms_norm_eps": 1e-5,
               "tie_word_embeddings": true, "rope_theta": 1e6, "moe_intermediate_size": 1792,
               "num_dense_layers": 2, "num_local_experts": 32, "num_experts_per_tok": 4})
    },
    describe: |settings| route(describe(settings)?, settings),
    ..DENSE
};

const TENSORS: Names = &[
    ("embedding_norm.weight", &[Part::FinalNorm]),
    ("operator_norm.weight", &[Part::MixerNorm]),
    ("self_attn.q_layernorm.weight", &[Part::QueryNorm]),
    ("self_attn.k_layernorm.weight", &[Part::KeyNorm]),
    ("self_attn.out_proj.weight", &[Part::MixerOutput]),
    ("conv.in_proj.weight", &[Part::MixerInput]),
    ("conv.conv.weight", &[Part::Convolution]),
    ("conv.out_proj.weight", &[Part::MixerOutput]),
    ("feed_forward.w1.weight", &[Part::Gate]),
    ("feed_forward.w3.weight", &[Part::Up]),
    ("feed_forward.w2.weight", &[Part::Down]),
    ("feed_forward.gate.weight", &[Part::Router]),
    ("feed_forward.expert_bias", &[Part::ChoiceBias]),
    ("feed_forward.experts.*.w1.weight", &[Part::Gate]),
    ("feed_forward.experts.*.w3.weight", &[Part::Up]),
    ("feed_forward.experts.*.w2.weight", &[Part::Down]),
    ("feed_forward.experts.gate_up_proj", &[Part::Gate, Part::Up]),
    ("feed_forward.experts.down_proj", &[Part::Down]),
    ("token_embd_norm.weight", &[Part::FinalNorm]),
    ("shortconv.in_proj.weight", &[Part::MixerInput]),
    ("shortconv.conv.weight", &[Part::Convolution]),
    ("shortconv.out_proj.weight", &[Part::MixerOutput]),
    ("exp_probs_b.bias", &[Part::ChoiceBias]),
];

fn describe(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[Key("conv_bias", "")])?;
    let taps = settings.size_or(Key("conv_L_cache", "shortconv.l_cache"), 3)?;
    let mut model = decoder::describe(settings, Variation::default())?;
    let attending = settings.sizes(Key("full_attn_idxs", ""))?;
    // GGUF gives such a layer no KV heads.
    let usual = |layer: usize| {
        model.layers[layer].mixer.attention().is_some_and(|it| it.kv_heads == 0)
            || attending.as_ref().is_some_and(|attending| !attending.contains(&layer))
    };
    let kinds =
        settings.layers_of_kind(Key("layer_types", ""), "conv", model.layers.len(), usual)?;
    for (layer, _) in model.layers.iter_mut().zip(kinds).filter(|&(_, is)| is) {
        layer.mixer = Mixer::Convolution(Convolution { taps });
    }
    Ok(model)
}

/// A checkpoint states the width of an ungated network with as many weights.
fn narrow(mut model: Architecture, settings: &Settings) -> Result<Architecture> {
    let is_adjusted = settings.flag(Key("block_auto_adjust_ff_dim", ""))?;
    if !is_adjusted.unwrap_or(settings.dialect == Dialect::Transformers) {
        return Ok(model);
    }
    let multiplier = settings.number(Key("block_ffn_dim_multiplier", ""))?;
    let unit = settings.size_or(Key("block_multiple_of", ""), 256)?.max(1);
    for layer in &mut model.layers {
        let neurons = 2 * layer.ffn.neurons / 3;
        let scaled = |by: f64| ((by * neurons as f64) as u32 as usize).next_multiple_of(unit);
        layer.ffn.neurons = multiplier.map_or(neurons, scaled);
    }
    Ok(model)
}

fn route(mut model: Architecture, settings: &Settings) -> Result<Architecture> {
    /// GGUF's number for a sigmoid.
    const SIGMOID: u64 = 2;

    settings.only(Key("", "expert_gating_func"), |function| function == SIGMOID)?;
    settings.only(Key("use_expert_bias", ""), |biased| biased == true)?;
    let dense = settings.size(Key("num_dense_layers", "leading_dense_block_count"))?.unwrap_or(0);
    for (index, layer) in model.layers.iter_mut().enumerate().skip(dense) {
        layer.ffn = decoder::mixture(settings, index, layer.ffn, false)?;
        layer.ffn.routing = layer.ffn.routing.map(|it| Routing { scoring: Scoring::Sigmoid, ..it });
    }
    Ok(model)
}
