"""SmallThinker, which `transformers` lacks: its tensors have Mixtral's shapes, and llama.cpp is its reference."""

import numpy as np

from .. import Config
from .family import Family, Tensors, causal_lm, split_experts
from .llama import MIXTRAL

CONFIG: Config = causal_lm("SmallThinker", "smallthinker") | {
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "moe_ffn_hidden_size": MIXTRAL["intermediate_size"],
    "moe_num_primary_experts": MIXTRAL["num_local_experts"],
    "moe_num_active_primary_experts": 2,
    "moe_primary_router_apply_softmax": False,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1.5e6,
    "rope_layout": [0, 1],
    "sliding_window_layout": [0, 1],
    # llama.cpp has no other.
    "sliding_window_size": 4096,
    "tie_word_embeddings": False,
}


def layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    split = {name.replace("mlp.gate.", "mlp.primary_router."): values for name, values in tensors.items()}
    split = split_experts(split, "gate", "up", "down")
    return {name.replace(".mlp.", ".block_sparse_moe."): values for name, values in split.items()}


FAMILIES = [Family("smallthinker", 201, CONFIG, [], layout=layout, gains={"o_proj": 6}, shaped_like=MIXTRAL)]
