"""LFM2: gated short convolutions between attention layers."""

import numpy as np

from .. import Config
from .family import Family, Tensors, causal_lm, split_experts

COMMON: Config = {"num_hidden_layers": 3, "conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "rope_theta": 1e6}

DENSE: Config = {
    **causal_lm("Lfm2", "lfm2"),
    **COMMON,
    "full_attn_idxs": [1],
    "num_heads": 2,
    "block_dim": 64,
    "conv_dim": 64,
    "conv_dim_out": 64,
    # Two thirds of it, rounded up to the multiple, is the width: 64.
    "block_ff_dim": 80,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
    "block_norm_eps": 1e-5,
    "block_use_swiglu": True,
    "use_pos_enc": True,
}

MOE: Config = {
    **causal_lm("Lfm2Moe", "lfm2_moe"),
    **COMMON,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "use_expert_bias": True,
    # GGUF has no place for another value.
    "routed_scaling_factor": 1.0,
}


def moe_layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    biases = {name: values.float() for name, values in tensors.items() if name.endswith("expert_bias")}
    return split_experts(tensors | biases, "w1", "w3", "w2")


FAMILIES = [
    Family("lfm2", 151, DENSE, [{"rope_theta": 1e4}]),
    Family("lfm2moe", 152, MOE, [{"norm_topk_prob": False}], layout=moe_layout, gains={r"\.gate\.": 0.5}),
]
