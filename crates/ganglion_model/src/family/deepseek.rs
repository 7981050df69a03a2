//! DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and MoE layers whose router has a bias
//! and may have expert groups.

use serde_json::{Value, json};

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, HEAD_DIM, KV_HEADS, Variation},
    llama, names, rope,
    settings::Key,
};
use crate::{Architecture, KvSource, Latent, Mixer, Part, Result, Scoring};

pub(super) const V3: Family = Family {
    name: Key("deepseek_v3", "deepseek2"),
    gguf_pairs_adjacent: false,
    tensors: &[ATTENTION, names::DEEPSEEK_MIXTURE, names::HEAD],
    aliases: &[decoder::ROUTED_ALIAS],
    defaults: || {
        json!({"vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18432,
               "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
               "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
               "qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 2048,
               "num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
               "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
               "first_k_dense_replace": 3, "num_nextn_predict_layers": 1,
               "expert_weights_norm": false})
    },
    describe,
    ..llama::FAMILY
};

pub(super) const KIMI_K2: Family = Family { name: Key("kimi_k2", ""), ..V3 };

pub(super) const GLM_FLASH: Family = Family {
    name: Key("glm4_moe_lite", ""),
    defaults: || {
        json!({"vocab_size": 154_880, "hidden_size": 2048, "intermediate_size": 10240,
               "num_hidden_layers": 47, "num_attention_heads": 20, "rms_norm_eps": 1e-5,
               "max_position_embeddings": 202_752, "q_lora_rank": 768, "kv_lora_rank": 512,
               "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
               "moe_intermediate_size": 1536, "num_local_experts": 64, "num_experts_per_tok": 4,
               "n_shared_experts": 1, "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1})
    },
    describe: |settings| {
        // `transformers` goes by `mlp_layer_types` alone, and without that has one dense layer.
        let mut settings = settings.clone();
        settings.set(decoder::LEADING_DENSE, 1.into());
        describe(&settings)
    },
    ..V3
};

const ATTENTION: Names = &[
    ("self_attn.q_a_proj.weight", &[Part::QueryDown]),
    ("self_attn.q_a_layernorm.weight", &[Part::QueryDownNorm]),
    ("self_attn.q_b_proj.weight", &[Part::Query]),
    ("self_attn.kv_a_proj_with_mqa.weight", &[Part::LatentDown]),
    ("self_attn.kv_a_layernorm.weight", &[Part::LatentNorm]),
    ("self_attn.kv_b_proj.weight", &[Part::KeyValueUp]),
    ("attn_q_a.weight", &[Part::QueryDown]),
    ("attn_q_a_norm.weight", &[Part::QueryDownNorm]),
    ("attn_q_b.weight", &[Part::Query]),
    ("attn_kv_a_mqa.weight", &[Part::LatentDown]),
    ("attn_kv_a_norm.weight", &[Part::LatentNorm]),
    ("attn_k_b.weight", &[Part::KeyUp]),
    ("attn_v_b.weight", &[Part::ValueUp]),
];

/// The vocabulary by which llama.cpp knows the early files of GLM-4.7-Flash, which state no router.
const GLM_VOCAB: usize = 154_880;

fn describe(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[Key("attention_bias", "")])?;
    settings.only(Key("scoring_func", ""), |it| it == "sigmoid")?;
    settings.only(Key("topk_method", ""), |it| it == "noaux_tc")?;
    settings.only(Key("moe_layer_freq", ""), |it| it == 1)?;
    let rotated = settings.size_or(Key("qk_rope_head_dim", rope::TURNED.1), 64)?;
    let mut plain = settings.without(&[
        rope::LOG_MULTIPLIER,
        Key("", "attention.value_length"),
        decoder::SHARED,
    ]);
    plain.set(HEAD_DIM, rotated.into());
    plain.set(KV_HEADS, Value::from(1));
    let mut model = decoder::describe(&plain, Variation::default())?;

    let latent = latent(settings, rotated, model.norm_eps)?;
    let mscale = mscale(settings, &mut model.ropes[0].magnitude)?;
    let scale = (mscale * mscale / ((latent.query_dim + rotated) as f64).sqrt()) as f32;
    let is_sigmoid = settings.dialect == Dialect::Transformers || model.vocab == GLM_VOCAB;
    let usual = if is_sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
    let scoring = decoder::scoring(settings)?.unwrap_or(usual);
    let dense = settings.size(decoder::LEADING_DENSE)?.unwrap_or(0);
    let kinds = Key("mlp_layer_types", "");
    settings
        .only(kinds, |list| list.as_array().is_some_and(|it| it.len() >= model.layers.len()))?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            (attention.head_dim, attention.scale) = (latent.rank + rotated, scale);
            attention.kv = KvSource::Latent(latent);
        }
        if settings.get(kinds).map_or(index >= dense, |kinds| kinds[index] == "sparse") {
            layer.ffn = decoder::scaled_mixture(settings, index, layer.ffn, scoring)?;
        }
    }
    Ok(model)
}

fn latent(settings: &Settings, rotated: usize, norm_eps: f32) -> Result<Latent> {
    let (query_dim, norm_eps) = match settings.size(Key("", "attention.key_length_mla"))? {
        Some(key_dim) => (key_dim.saturating_sub(rotated), norm_eps),
        // `transformers` leaves these norms their default.
        None if settings.dialect == Dialect::Transformers => {
            (settings.size_or(Key("qk_nope_head_dim", ""), 128)?, 1e-6)
        }
        None => {
            let problem = "it has `attn_kv_b`, so it predates llama.cpp's current MLA layout";
            return Err(settings.unsupported(problem.to_owned()));
        }
    };
    Ok(Latent {
        rank: settings.size_or(Key("kv_lora_rank", "attention.kv_lora_rank"), 512)?,
        query_rank: settings
            .size(Key("q_lora_rank", "attention.q_lora_rank"))?
            .filter(|&it| it > 0),
        query_dim,
        value_dim: settings.size_or(Key("v_head_dim", "attention.value_length_mla"), 128)?,
        pairs_adjacent: settings.flag(Key("rope_interleave", ""))?.unwrap_or(true),
        norm_eps,
    })
}

/// What YaRN multiplies whole queries and keys by. GGUF's setting for that changes RoPE's `magnitude` too.
fn mscale(settings: &Settings, magnitude: &mut f32) -> Result<f64> {
    if settings.dialect == Dialect::Transformers {
        let rate = rope::rope_settings(settings)?.number(Key("mscale_all_dim", ""))?;
        return rope::mscale(settings, rate.unwrap_or(0.0));
    }
    let rate = settings.factor(rope::LOG_MULTIPLIER)?.map(|tenths| 10.0 * tenths);
    if rate.is_some() {
        *magnitude /= rope::mscale(settings, 1.0)? as f32;
    }
    Ok(f64::from(*magnitude) * rope::mscale(settings, rate.unwrap_or(0.0))?)
}
