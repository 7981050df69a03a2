"""Mixtures with DeepSeek's router: GLM-4.5, and with latent attention DeepSeek V3 and GLM-4.7-Flash."""

from dataclasses import replace

import numpy as np
import torch

from .. import Config
from .family import WIDE_HEADS, Family, Tensors, causal_lm, split_experts

MIXTURE: Config = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}

GLM: Config = {
    **causal_lm("Glm4Moe", "glm4_moe"),
    **MIXTURE,
    **WIDE_HEADS,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
}

LATENT: Config = MIXTURE | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "topk_method": "noaux_tc",
    # GLM-4.7-Flash does not say so, and llama.cpp knows it by its size.
    "scoring_func": "sigmoid",
}

FLASH: Config = causal_lm("Glm4MoeLite", "glm4_moe_lite") | LATENT | {"num_hidden_layers": 2, "v_head_dim": 64}

YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK: Config = {
    **causal_lm("DeepseekV3", "deepseek_v3"),
    **LATENT,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "rope_theta": 10000,
    "rope_scaling": YARN | {"beta_fast": 32, "beta_slow": 1},
}

BLOCK = 32
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    biases = {name: values.float() for name, values in tensors.items() if name.endswith("correction_bias")}
    return split_experts(tensors | biases, "gate_proj", "up_proj", "down_proj")


def fp8_layout(tensors: Tensors, rng: np.random.Generator) -> Tensors:
    """Each projection as E4M3 numbers, with a scale for each block."""
    tensors = layout(tensors, rng)
    for name in [name for name in tensors if "_proj" in name]:
        values = tensors[name].float()
        scales = torch.nn.functional.max_pool2d(values.abs()[None], BLOCK, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(values), : values.shape[1]]
        tensors |= {name: (values / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    return tensors


ROUTING: list[Config] = [{"norm_topk_prob": False}, {"routed_scaling_factor": 1.0}]
GAINS = {r"\.gate\.": 0.5, "q_b_proj": 1.5}
V3 = Family(
    "deepseek3",
    173,
    DEEPSEEK,
    [*ROUTING, {"topk_group": 4}, {"rope_interleave": False}, {"rope_scaling": YARN | {"mscale_all_dim": 0}}],
    layout=layout,
    gains=GAINS | {"q_b_proj": 1},
)

FAMILIES = [
    Family("glm4moe", 171, GLM, [*ROUTING, {"partial_rotary_factor": 1.0}], layout=layout, gains=GAINS, has_head=True),
    Family("glm4moelite", 172, FLASH, [*ROUTING, {"rope_theta": 1e4}], layout=layout, gains=GAINS, has_head=True),
    V3,
    replace(
        V3,
        name="deepseek3-fp8",
        config=DEEPSEEK | {"quantization_config": FP8, "q_lora_rank": None, "qk_rope_head_dim": 32},
        layout=fp8_layout,
        gains=V3.gains | {"q_proj": 0.7},
        has_gguf=False,
    ),
]
