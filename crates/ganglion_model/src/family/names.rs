//! What checkpoints and GGUF files call their tensors, where more than one family agrees.

use crate::Part::{self, *};

/// Names, each with the parts whose rows it stacks. `*` is an expert's number.
///
/// A name means the first of its entries whose parts the layer has a place for. One without parts is
/// a tensor that the model may do without, and is skipped.
pub(super) type Names = &'static [(&'static str, &'static [Part])];

/// The tensors outside the layers, without a checkpoint's `model.` prefix.
pub(super) const MODEL: Names = &[
    ("embed_tokens.weight", &[Embedding]),
    ("norm.weight", &[FinalNorm]),
    ("lm_head.weight", &[Output]),
    ("token_embd.weight", &[Embedding]),
    ("output_norm.weight", &[FinalNorm]),
    ("output.weight", &[Output]),
];

/// Llama's layers, and the usual names of experts.
pub(super) const LAYER: Names = &[
    ("input_layernorm.weight", &[MixerNorm]),
    ("self_attn.q_proj.weight", &[Query]),
    ("self_attn.k_proj.weight", &[Key]),
    ("self_attn.v_proj.weight", &[Value]),
    ("self_attn.o_proj.weight", &[MixerOutput]),
    ("self_attn.o_proj.bias", &[MixerOutputBias]),
    ("post_attention_layernorm.weight", &[FfnNorm]),
    ("mlp.gate_proj.weight", &[Gate]),
    ("mlp.up_proj.weight", &[Up]),
    ("mlp.down_proj.weight", &[Down]),
    ("mlp.gate.weight", &[Router]),
    ("mlp.experts.*.gate_proj.weight", &[Gate]),
    ("mlp.experts.*.up_proj.weight", &[Up]),
    ("mlp.experts.*.down_proj.weight", &[Down]),
    ("mlp.experts.gate_up_proj", &[Gate, Up]),
    ("mlp.experts.down_proj", &[Down]),
    ("attn_norm.weight", &[MixerNorm]),
    ("attn_q.weight", &[Query]),
    ("attn_k.weight", &[Key]),
    ("attn_v.weight", &[Value]),
    ("attn_qkv.weight", &[Query, Key, Value]),
    ("attn_output.weight", &[MixerOutput]),
    ("attn_output.bias", &[MixerOutputBias]),
    ("ffn_norm.weight", &[FfnNorm]),
    ("ffn_gate.weight", &[Gate]),
    ("ffn_up.weight", &[Up]),
    ("ffn_down.weight", &[Down]),
    ("ffn_gate_inp.weight", &[Router]),
    ("ffn_gate_exps.weight", &[Gate]),
    ("ffn_up_exps.weight", &[Up]),
    ("ffn_gate_up_exps.weight", &[Gate, Up]),
    ("ffn_down_exps.weight", &[Down]),
    ("ffn_gate.*.weight", &[Gate]),
    ("ffn_up.*.weight", &[Up]),
    ("ffn_down.*.weight", &[Down]),
    ("ffn_gate_shexp.weight", &[SharedGate]),
    ("ffn_up_shexp.weight", &[SharedUp]),
    ("ffn_down_shexp.weight", &[SharedDown]),
];

/// Every family knows these. One that lists them always has them.
pub(super) const QKV_BIASES: Names = &[
    ("self_attn.q_proj.bias", &[QueryBias]),
    ("self_attn.k_proj.bias", &[KeyBias]),
    ("self_attn.v_proj.bias", &[ValueBias]),
    ("attn_q.bias", &[QueryBias]),
    ("attn_k.bias", &[KeyBias]),
    ("attn_v.bias", &[ValueBias]),
    ("attn_qkv.bias", &[QueryBias, KeyBias, ValueBias]),
];

pub(super) const QK_NORMS: Names = &[
    ("self_attn.q_norm.weight", &[QueryNorm]),
    ("self_attn.k_norm.weight", &[KeyNorm]),
    ("attn_q_norm.weight", &[QueryNorm]),
    ("attn_k_norm.weight", &[KeyNorm]),
];

/// The shared expert and the router's bias, as DeepSeek has them.
pub(super) const DEEPSEEK_MIXTURE: Names = &[
    ("mlp.shared_experts.gate_proj.weight", &[SharedGate]),
    ("mlp.shared_experts.up_proj.weight", &[SharedUp]),
    ("mlp.shared_experts.down_proj.weight", &[SharedDown]),
    ("mlp.gate.e_score_correction_bias", &[ChoiceBias]),
    ("exp_probs_b.bias", &[ChoiceBias]),
];

/// A multi-token-prediction head's own tensors.
pub(super) const HEAD: Names = &[
    ("enorm.weight", &[HeadEmbeddingNorm]),
    ("hnorm.weight", &[HeadStateNorm]),
    ("eh_proj.weight", &[HeadProjection]),
    ("shared_head.norm.weight", &[HeadNorm]),
    ("mtp.pre_fc_norm_embedding.weight", &[HeadEmbeddingNorm]),
    ("mtp.pre_fc_norm_hidden.weight", &[HeadStateNorm]),
    ("mtp.fc.weight", &[HeadProjection]),
    ("mtp.fc_embedding.weight", &[HeadEmbeddingProjection]),
    ("mtp.fc_hidden.weight", &[HeadStateProjection]),
    ("mtp.norm.weight", &[HeadNorm]),
    ("nextn.enorm.weight", &[HeadEmbeddingNorm]),
    ("nextn.hnorm.weight", &[HeadStateNorm]),
    ("nextn.eh_proj.weight", &[HeadProjection]),
    ("nextn.shared_head_norm.weight", &[HeadNorm]),
    // Its copies of the model's embedding table and output matrix.
    ("embed_tokens.weight", &[]),
    ("shared_head.head.weight", &[]),
    ("nextn.embed_tokens.weight", &[]),
    ("nextn.shared_head_head.weight", &[]),
];
