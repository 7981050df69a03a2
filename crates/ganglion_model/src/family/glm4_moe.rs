//! GLM-4.5 to 4.7: attention with RoPE on half of each head, and DeepSeek's MoE layers.

use serde_json::json;

use super::{
    Family, Settings,
    decoder::{self, Variation},
    llama, names,
    settings::Key,
};
use crate::{Architecture, Part, Result, Scoring};

pub(super) const FAMILY: Family = Family {
    name: Key("glm4_moe", "glm4moe"),
    gguf_pairs_adjacent: false,
    tensors: &[
        &[("post_attention_norm.weight", &[Part::FfnNorm])],
        names::QK_NORMS,
        names::DEEPSEEK_MIXTURE,
        names::HEAD,
    ],
    options: |settings, part| {
        Ok(match part {
            Part::QueryNorm | Part::KeyNorm => Some(settings.flag(Key("use_qk_norm", ""))?),
            // `attention_bias` is for the other three.
            Part::MixerOutputBias => Some(Some(false)),
            _ => None,
        })
    },
    aliases: &[decoder::ROUTED_ALIAS],
    defaults: || {
        json!({"vocab_size": 151_552, "intermediate_size": 10944, "num_hidden_layers": 46,
               "num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
               "max_position_embeddings": 131_072, "partial_rotary_factor": 0.5,
               "moe_intermediate_size": 1408, "num_local_experts": 128, "num_experts_per_tok": 8,
               "n_shared_experts": 1, "first_k_dense_replace": 1, "use_qk_norm": false,
               "num_nextn_predict_layers": 1, "expert_weights_norm": false})
    },
    describe,
    ..llama::FAMILY
};

fn describe(settings: &Settings) -> Result<Architecture> {
    let variation = Variation { partial_rope: true, ..Variation::default() };
    let mut model = decoder::describe(&settings.without(&[decoder::SHARED]), variation)?;
    let scoring = decoder::scoring(settings)?.unwrap_or(Scoring::Sigmoid);
    let dense = settings.size(decoder::LEADING_DENSE)?.unwrap_or(0);
    for (index, layer) in model.layers.iter_mut().enumerate().skip(dense) {
        layer.ffn = decoder::scaled_mixture(settings, index, layer.ffn, scoring)?;
    }
    Ok(model)
}
