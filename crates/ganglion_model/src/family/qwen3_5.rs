//! Qwen3-Next, Qwen3.5 and 3.6: Gated DeltaNet layers between gated attention layers. The feed-forward
//! networks are dense, or MoE with a shared expert.

use serde_json::json;

use super::{
    Dialect, Family, Form, Names, Settings,
    decoder::{self, Variation},
    names, qwen,
    settings::Key,
};
use crate::{Architecture, DeltaNet, Mixer, Part, Result};

pub(super) const DENSE: Family = Family {
    name: Key("qwen3_5", "qwen35"),
    tensors: &[MIXERS, names::QK_NORMS, names::HEAD],
    form,
    defaults: || {
        json!({"vocab_size": 248_320, "intermediate_size": 12288, "num_attention_heads": 16,
               "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
               "partial_rotary_factor": 0.25})
    },
    describe,
    ..qwen::QWEN3
};

pub(super) const MIXTURE: Family = Family {
    name: Key("qwen3_5_moe", "qwen35moe"),
    tensors: &[MIXERS, names::QK_NORMS, qwen::SHARED_EXPERT, names::HEAD],
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"vocab_size": 248_320, "hidden_size": 2048, "num_hidden_layers": 40,
               "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
               "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
               "num_local_experts": 256, "num_experts_per_tok": 8, "feed_forward_length": 0})
    },
    describe: |settings| {
        let mut model = describe(&settings.without(&[decoder::SHARED]))?;
        // The reference always normalises.
        let settings = &settings.without(&[decoder::NORMALIZE]);
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.ffn = decoder::mixture(settings, index, layer.ffn, true)?;
        }
        Ok(model)
    },
    ..DENSE
};

pub(super) const NEXT: Family = Family {
    name: Key("qwen3_next", "qwen3next"),
    defaults: || {
        json!({"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 5632,
               "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
               "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
               "num_local_experts": 512, "num_experts_per_tok": 10})
    },
    describe: |settings| {
        let mut model = describe(&settings.without(&[decoder::SHARED]))?;
        for (index, layer) in model.layers.iter_mut().enumerate() {
            if let Mixer::DeltaNet(net) = &mut layer.mixer {
                // Only early GGUF files keep the checkpoint's one matrix.
                let grouped_input = !settings.omits(&format!("blk.{index}.ssm_in.weight"));
                *net = DeltaNet { tiled: false, grouped_input, grouped_gates: true, ..*net };
            }
        }
        qwen::route(model, settings, true)
    },
    ..MIXTURE
};

pub(super) const MIXERS: Names = &[
    ("self_attn.q_proj.weight", &[Part::Query, Part::MixerGate]),
    ("linear_attn.in_proj_qkv.weight", &[Part::MixerInput]),
    ("linear_attn.in_proj_z.weight", &[Part::MixerGate]),
    ("linear_attn.in_proj_b.weight", &[Part::WriteInput]),
    ("linear_attn.in_proj_a.weight", &[Part::DecayInput]),
    ("linear_attn.in_proj_qkvz.weight", &[Part::GroupedInput]),
    ("linear_attn.in_proj_ba.weight", &[Part::GroupedGates]),
    ("linear_attn.conv1d.weight", &[Part::Convolution]),
    ("linear_attn.dt_bias", &[Part::DecayBias]),
    ("linear_attn.A_log", &[Part::DecayScale]),
    ("linear_attn.norm.weight", &[Part::StateNorm]),
    ("linear_attn.out_proj.weight", &[Part::MixerOutput]),
    ("attn_q.weight", &[Part::Query, Part::MixerGate]),
    ("attn_qkv.weight", &[Part::Query, Part::MixerGate, Part::Key, Part::Value]),
    ("attn_qkv.weight", &[Part::MixerInput]),
    ("attn_gate.weight", &[Part::MixerGate]),
    ("attn_qkv_gate.weight", &[Part::MixerInput, Part::MixerGate]),
    ("ssm_beta.weight", &[Part::WriteInput]),
    ("ssm_alpha.weight", &[Part::DecayInput]),
    ("ssm_beta_alpha.weight", &[Part::WriteInput, Part::DecayInput]),
    ("ssm_in.weight", &[Part::GroupedInput]),
    ("ssm_ba.weight", &[Part::GroupedGates]),
    ("ssm_conv1d.weight", &[Part::Convolution]),
    ("ssm_dt.bias", &[Part::DecayBias]),
    ("ssm_a", &[Part::DecayScale]),
    ("ssm_norm.weight", &[Part::StateNorm]),
    ("ssm_out.weight", &[Part::MixerOutput]),
    ("post_attention_norm.weight", &[Part::FfnNorm]),
];

/// GGUF has the values as they are used.
fn form(part: Part, dialect: Dialect) -> Form {
    use Part::*;

    let value: Option<fn(f32) -> f32> = match part {
        _ if dialect == Dialect::Gguf => None,
        _ if part.is_norm() && part != StateNorm => Some(|weight| 1.0 + weight),
        DecayScale => Some(|log| -libm::expf(log)),
        _ => None,
    };
    Form { alternates: part == Query, value, ..Form::default() }
}

pub(super) fn describe(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[Key("attention_bias", "")])?;
    let value_heads = settings.size_or(Key("linear_num_value_heads", "ssm.time_step_rank"), 32)?;
    let value_dim = match settings.size(Key("", "ssm.inner_size"))? {
        Some(all) => all / value_heads.max(1),
        None => settings.size_or(Key("linear_value_head_dim", "ssm.state_size"), 128)?,
    };
    let net = DeltaNet {
        key_heads: settings.size_or(Key("linear_num_key_heads", "ssm.group_count"), 16)?,
        value_heads,
        key_dim: settings.size_or(Key("linear_key_head_dim", "ssm.state_size"), 128)?,
        value_dim,
        taps: settings.size_or(Key("linear_conv_kernel_dim", "ssm.conv_kernel"), 4)?,
        tiled: settings.dialect == Dialect::Gguf,
        sigmoid_gate: false,
        grouped_input: false,
        grouped_gates: false,
    };
    settings.only(Key("attn_output_gate", ""), |is_gated| is_gated == true)?;
    settings.only(Key("output_gate_type", ""), |gate| gate == "silu" || gate == "swish")?;
    let mut model =
        decoder::describe(settings, Variation { partial_rope: true, ..Variation::default() })?;

    let interval = settings.size(Key("full_attention_interval", "full_attention_interval"))?;
    let usual = |layer: usize| !(layer + 1).is_multiple_of(interval.unwrap_or(4));
    let kinds = Key("layer_types", "attention.recurrent_layers");
    let recurrent =
        settings.layers_of_kind(kinds, "linear_attention", model.layers.len(), usual)?;
    for (layer, _) in model.layers.iter_mut().zip(recurrent).filter(|&(_, is)| is) {
        layer.mixer = Mixer::DeltaNet(net);
    }
    Ok(model)
}
