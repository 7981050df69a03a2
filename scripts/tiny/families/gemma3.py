"""Gemma 3: local and global layers with rotary embeddings of their own, and a norm on both sides of each block."""

from .. import Config
from .family import WIDE_HEADS, Family, causal_lm

CONFIG: Config = {
    **causal_lm("Gemma3", "gemma3_text"),
    **WIDE_HEADS,
    # llama.cpp makes every sixth layer global, and divides scores by the root of a head's width.
    "num_hidden_layers": 7,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 20,
    "intermediate_size": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}

MISREADINGS: list[Config] = [
    {"sliding_window": 19},
    {"sliding_window": 21},
    {"sliding_window_pattern": 5},
    {"query_pre_attn_scalar": 64},
    {"rope_scaling": None},
    {"rope_local_base_freq": 1e6},
]

GAINS = {"embed_tokens": 1 / 8, "^model.norm": 8, "post_(attention|feedforward)_layernorm": 0.5}
FAMILIES = [Family("gemma3", 161, CONFIG, MISREADINGS, gains=GAINS, norm_offset=1)]
