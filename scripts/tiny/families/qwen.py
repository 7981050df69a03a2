"""Qwen2 and Qwen3, dense and with experts."""

import numpy as np

from .. import Config
from .family import WIDE_HEADS, Family, Tensors, causal_lm, split_experts

COMMON: Config = {
    "hidden_act": "silu",
    "intermediate_size": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "use_sliding_window": False,
    "sliding_window": 24,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
}
THIRD: Config = COMMON | WIDE_HEADS | {"attention_bias": False, "rope_scaling": None, "sliding_window": None}
EXPERTS: Config = {"decoder_sparse_step": 1, "moe_intermediate_size": 32, "tie_word_embeddings": False}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

QWEN2: Config = causal_lm("Qwen2", "qwen2") | COMMON
QWEN3: Config = causal_lm("Qwen3", "qwen3") | THIRD | {"rope_scaling": YARN}

QWEN2_MOE: Config = {
    **causal_lm("Qwen2Moe", "qwen2_moe"),
    **COMMON,
    **EXPERTS,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "norm_topk_prob": False,
    "shared_expert_intermediate_size": 64,
}

QWEN3_MOE: Config = {
    **causal_lm("Qwen3Moe", "qwen3_moe"),
    **THIRD,
    **EXPERTS,
    "mlp_only_layers": [],
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    return split_experts(tensors, "gate_proj", "up_proj", "down_proj")


FAMILIES = [
    Family("qwen2", 111, QWEN2, [{"use_sliding_window": True}]),
    Family("qwen3", 112, QWEN3, [{"rope_scaling": None}, {"rope_scaling": YARN | {"attention_factor": 1.0}}]),
    Family("qwen2moe", 113, QWEN2_MOE, [{"norm_topk_prob": True}], layout=layout),
    Family("qwen3moe", 114, QWEN3_MOE, [{"norm_topk_prob": False}], layout=layout),
]
