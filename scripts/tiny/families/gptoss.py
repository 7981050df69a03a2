"""gpt-oss, with its experts in MXFP4 as it is published, and in BF16 as it is fine-tuned."""

import numpy as np
import torch

from .. import Config
from .family import WIDE_HEADS, Family, Tensors, causal_lm

CODE_SPREAD = 2.93
"""The root mean square of MXFP4's sixteen values."""

YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 128,
    "truncate": False,
}

FLOATS: Config = {
    **causal_lm("GptOss", "gpt_oss"),
    **WIDE_HEADS,
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "rms_norm_eps": 1e-5,
    "initial_context_length": 128,
    "rope_theta": 150000,
    "rope_scaling": YARN,
    "tie_word_embeddings": False,
}

MXFP4: Config = FLOATS | {
    "intermediate_size": 64,
    "num_local_experts": 6,
    # llama.cpp rounds the ends of YaRN's ramp whatever `truncate` says. With this base they are whole already.
    "rope_theta": 172236,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}

MISREADINGS: list[Config] = [
    {"swiglu_limit": 1e9},
    {"swiglu_alpha": 1.0},
    {"sliding_window": 23},
    {"sliding_window": 25},
]

# Gate and up reach the clamp. YaRN sharpens attention by itself.
GAINS = {"gate_up_proj$": 4, "gate_up_proj_bias": 4, "down_proj$": 0.1, "q_proj": 0.7}


def mxfp4_layout(tensors: Tensors, rng: np.random.Generator) -> Tensors:
    """Random codes in place of the experts' weights, at about their spread."""
    packed = {}
    for name, values in tensors.items():
        if not name.endswith("_proj"):
            packed[name] = values
            continue
        experts, inputs, outputs = values.shape
        blocks = (experts, outputs, inputs // 32)
        exponent = 127 + np.log2(float(values.float().std()) / CODE_SPREAD)
        packed[f"{name}_blocks"] = torch.from_numpy(rng.integers(0, 256, (*blocks, 16), np.uint8))
        packed[f"{name}_scales"] = torch.from_numpy(np.round(exponent + rng.uniform(-1, 0.5, blocks)).astype(np.uint8))
    return packed


FAMILIES = [
    # Engines multiply MXFP4 by 8-bit activations.
    Family("gptoss", 141, MXFP4, MISREADINGS, None, mxfp4_layout, GAINS, greedy_margin=0.15, llama_cpp_tolerance=0.02),
    Family(
        "gptoss-bf16",
        142,
        FLOATS,
        [*MISREADINGS, {"rope_scaling": YARN | {"truncate": True}}],
        gains=GAINS,
        has_gguf=False,
    ),
]
