//! Gemma 4: local and global attention with different head sizes, and norms before and after each block. The
//! small models have per-layer embeddings and share KV between layers. In the MoE models, the dense network
//! is treated as a shared expert.

use serde_json::{Value, json};

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, HEAD_DIM, KV_HEADS, LOGIT_CAP, PER_LAYER, Variation, WINDOW},
    llama, names,
    settings::Key,
};
use crate::{Activation, Architecture, Attention, DraftHead, Ffn, KvSource, Mixer, Part, Result};

pub(super) const FAMILY: Family = Family {
    name: Key("gemma4", "gemma4"),
    gguf_pairs_adjacent: false,
    tensors: &[TENSORS, names::QK_NORMS],
    aliases: &[
        ("hidden_activation", "hidden_act"),
        ("top_k_experts", "num_experts_per_tok"),
        ("expert_intermediate_size", "moe_intermediate_size"),
        decoder::EXPERTS_ALIAS,
    ],
    defaults: || {
        json!({"vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
               "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "max_position_embeddings": 131_072, "sliding_window": 512,
               "tie_word_embeddings": true, "hidden_size_per_layer_input": 256, "rope_parameters": {
                   "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                   "full_attention": {"rope_type": "proportional", "rope_theta": 1e6,
                                      "partial_rotary_factor": 0.25}},
               "rope.freq_base_swa": 1e4})
    },
    describe,
    ..llama::FAMILY
};

/// The same text model, with neither per-layer embeddings nor experts.
pub(super) const UNIFIED: Family = Family {
    name: Key("gemma4_unified", ""),
    defaults: || {
        let mut defaults = (FAMILY.defaults)();
        defaults["max_position_embeddings"] = 262_144.into();
        defaults["sliding_window"] = 1024.into();
        defaults["hidden_size_per_layer_input"] = 0.into();
        defaults
    },
    ..FAMILY
};

/// A model that drafts for one of the others. A checkpoint has the family's own `model_type`.
pub(super) const ASSISTANT: Family = Family { name: Key("", "gemma4-assistant"), ..FAMILY };

const TENSORS: Names = &[
    ("embed_tokens_per_layer.weight", &[Part::LayerEmbedding]),
    ("per_layer_model_projection.weight", &[Part::LayerProjection]),
    ("per_layer_projection_norm.weight", &[Part::LayerProjectionNorm]),
    ("post_attention_layernorm.weight", &[Part::PostMixerNorm]),
    ("pre_feedforward_layernorm.weight", &[Part::SharedNorm]),
    ("pre_feedforward_layernorm.weight", &[Part::FfnNorm]),
    ("pre_feedforward_layernorm_2.weight", &[Part::FfnNorm]),
    ("post_feedforward_layernorm.weight", &[Part::PostFfnNorm]),
    ("post_feedforward_layernorm_1.weight", &[Part::PostSharedNorm]),
    ("post_feedforward_layernorm_2.weight", &[Part::PostExpertsNorm]),
    ("mlp.gate_proj.weight", &[Part::SharedGate]),
    ("mlp.up_proj.weight", &[Part::SharedUp]),
    ("mlp.down_proj.weight", &[Part::SharedDown]),
    ("router.proj.weight", &[Part::Router]),
    ("router.scale", &[Part::RouterNorm]),
    ("router.per_expert_scale", &[Part::ExpertScale]),
    ("experts.gate_up_proj", &[Part::Gate, Part::Up]),
    ("experts.down_proj", &[Part::Down]),
    ("per_layer_input_gate.weight", &[Part::EmbeddingGate]),
    ("per_layer_projection.weight", &[Part::EmbeddingOutput]),
    ("post_per_layer_input_norm.weight", &[Part::PostEmbeddingNorm]),
    ("layer_scalar", &[Part::LayerScale]),
    ("per_layer_token_embd.weight", &[Part::LayerEmbedding]),
    ("per_layer_model_proj.weight", &[Part::LayerProjection]),
    ("per_layer_proj_norm.weight", &[Part::LayerProjectionNorm]),
    ("post_attention_norm.weight", &[Part::PostMixerNorm]),
    ("ffn_norm.weight", &[Part::SharedNorm]),
    ("pre_ffw_norm_2.weight", &[Part::FfnNorm]),
    ("post_ffw_norm.weight", &[Part::PostFfnNorm]),
    ("post_ffw_norm_1.weight", &[Part::PostSharedNorm]),
    ("post_ffw_norm_2.weight", &[Part::PostExpertsNorm]),
    ("ffn_gate.weight", &[Part::SharedGate]),
    ("ffn_up.weight", &[Part::SharedUp]),
    ("ffn_down.weight", &[Part::SharedDown]),
    ("ffn_gate_inp.scale", &[Part::RouterNorm]),
    ("ffn_down_exps.scale", &[Part::ExpertScale]),
    ("inp_gate.weight", &[Part::EmbeddingGate]),
    ("proj.weight", &[Part::EmbeddingOutput]),
    ("post_norm.weight", &[Part::PostEmbeddingNorm]),
    ("layer_output_scale.weight", &[Part::LayerScale]),
    ("pre_projection.weight", &[Part::HeadProjection]),
    ("post_projection.weight", &[Part::HeadOutput]),
    ("nextn.pre_projection.weight", &[Part::HeadProjection]),
    ("nextn.post_projection.weight", &[Part::HeadOutput]),
    // Files keep these in the layers that read another's cache.
    ("self_attn.k_proj.weight", &[]),
    ("self_attn.v_proj.weight", &[]),
    ("self_attn.k_norm.weight", &[]),
    ("attn_k.weight", &[]),
    ("attn_v.weight", &[]),
    ("attn_k_norm.weight", &[]),
];

const KEY_IS_VALUE: Key = Key("attention_k_eq_v", "");

fn describe(settings: &Settings) -> Result<Architecture> {
    let target = settings.size(Key("backbone_hidden_size", "embedding_length_out"))?;
    // GGUF counts all of an assistant's layers as further ones.
    let settings = &settings.without(&[Key("", "nextn_predict_layers")][..target.iter().len()]);
    settings.only(decoder::ACTIVATION, |name| name == "gelu_pytorch_tanh")?;
    settings.only(Key("use_bidirectional_attention", ""), |scope| scope == "vision")?;
    let [mut model, local] = [describe_kind(settings, false)?, describe_kind(settings, true)?];
    let count = model.layers.len();
    let usual = |layer: usize| !(layer + 1).is_multiple_of(6);
    let mut slides =
        settings.layers_of_kind(decoder::SLIDING, "sliding_attention", count, usual)?;
    // `transformers` makes the last layer global whatever it is told.
    slides[count - 1] &= settings.dialect == Dialect::Gguf;

    let window = decoder::window(settings, model.context)?;
    let shared = settings.size(Key("num_kv_shared_layers", "attention.shared_kv_layers"))?;
    let own = count.saturating_sub(shared.unwrap_or(0));
    let is_routed = settings.flag(Key("enable_moe_block", ""))? == Some(true)
        || settings.size(Key("", "expert_count"))? > Some(0);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if slides[index] {
            *layer = local.layers[index];
        }
        let Mixer::Attention(attention) = &mut layer.mixer else { continue };
        attention.normalize_values = true;
        if slides[index] {
            (attention.rope, attention.window) = (1, window);
        }
        resize(settings, index, attention)?;
        if target.is_some() {
            attention.kv = KvSource::Target;
        } else if index >= own {
            // With no such layer it names itself, which is refused.
            let source = slides[..own].iter().rposition(|&kind| kind == slides[index]);
            attention.kv = KvSource::Layer(source.unwrap_or(index));
            if settings.flag(Key("use_double_wide_mlp", ""))? == Some(true) {
                layer.ffn.neurons *= 2;
            }
        } else if !slides[index] && settings.flag(KEY_IS_VALUE)? == Some(true)
            || ["v", "qkv"]
                .iter()
                .all(|it| settings.omits(&format!("blk.{index}.attn_{it}.weight")))
        {
            attention.kv = KvSource::Key;
        }
        if is_routed {
            let shared = Some(layer.ffn.neurons);
            layer.ffn = Ffn { shared, ..decoder::mixture(settings, index, layer.ffn, false)? };
        }
    }

    model.ropes.extend(local.ropes);
    model.embedding_scale = (model.hidden as f32).sqrt();
    model.logit_cap = settings.factor(LOGIT_CAP)?.map(|cap| cap as f32);
    let width = Key("hidden_size_per_layer_input", "embedding_length_per_layer_input");
    model.layer_embedding = settings.size(width)?.filter(|&width| width > 0);
    model.draft_head = target.map(|width| DraftHead::Assistant { width });
    Ok(model)
}

/// The model as if all its layers were local, or all global.
fn describe_kind(all: &Settings, is_local: bool) -> Result<Architecture> {
    let mut settings = all.without(&[WINDOW, LOGIT_CAP, PER_LAYER]);
    let kind = if is_local { "sliding_attention" } else { "full_attention" };
    let ropes = Key("rope_parameters", "");
    if let Some(both) = all.object(ropes)? {
        settings.set(ropes, both.get(kind).cloned().ok_or_else(|| all.lacks(Key(kind, "")))?);
    }
    if is_local {
        settings = settings.renamed(&[
            ("attention.key_length_swa", "attention.key_length"),
            ("attention.value_length_swa", "attention.value_length"),
            ("rope.dimension_count_swa", "rope.dimension_count"),
            ("rope.freq_base_swa", "rope.freq_base"),
        ]);
    } else if let Some(layers) = all.object(PER_LAYER)? {
        let stated = layers.values().find_map(|layer| layer.get(HEAD_DIM.0));
        stated.into_iter().for_each(|size| settings.set(HEAD_DIM, size.clone()));
    } else if all.dialect == Dialect::Transformers {
        settings.set(HEAD_DIM, all.size_or(Key("global_head_dim", ""), 512)?.into());
        let heads = all.size(Key("num_global_key_value_heads", ""))?;
        if let (Some(heads), Some(true)) = (heads, all.flag(KEY_IS_VALUE)?) {
            settings.set(KV_HEADS, heads.into());
        }
    }
    let activation = Some(Activation::Gelu);
    let variation = Variation { attention_scale: Some(1.0), activation, ..Variation::default() };
    decoder::describe(&settings, variation)
}

/// Applies what `per_layer_config` says of a layer. Its keys are numbers, some with leading zeros.
fn resize(settings: &Settings, layer: usize, attention: &mut Attention) -> Result<()> {
    let mut layers = settings.object(PER_LAYER)?.into_iter().flatten();
    let Some((_, Value::Object(own))) = layers.find(|(key, _)| key.parse() == Ok(layer)) else {
        return Ok(());
    };
    let is_known = |key: &String| key == HEAD_DIM.0 || key == KV_HEADS.0;
    settings.only(PER_LAYER, |_| own.keys().all(is_known))?;
    let own = settings.within(own.clone());
    own.only(HEAD_DIM, |size| size == attention.head_dim)?;
    attention.kv_heads = own.size(KV_HEADS)?.unwrap_or(attention.kv_heads);
    Ok(())
}
