"""Llama 3, Mistral, Ministral 3, Mixtral and Granite."""

import numpy as np

from .. import Config
from .family import WIDE_HEADS, Family, Tensors, causal_lm, split_experts

DENSE: Config = {"hidden_act": "silu", "intermediate_size": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}

LLAMA3: Config = {
    **causal_lm("Llama", "llama"),
    **DENSE,
    **WIDE_HEADS,
    "attention_bias": False,
    "mlp_bias": False,
    "pretraining_tp": 1,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    "tie_word_embeddings": True,
}

MISTRAL: Config = causal_lm("Mistral", "mistral") | DENSE | WIDE_HEADS | {"rope_theta": 1e6, "sliding_window": 44}

MIXTRAL: Config = {
    **causal_lm("Mixtral", "mixtral"),
    **DENSE,
    "intermediate_size": 32,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "rope_theta": 1e6,
    "sliding_window": None,
}

GRANITE: Config = {
    **causal_lm("Granite", "granite"),
    **DENSE,
    "attention_bias": False,
    "mlp_bias": False,
    "rope_theta": 5e6,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.03125,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}

GRANITE_GAINS = {
    "embed_tokens": 1 / GRANITE["embedding_multiplier"],
    "q_proj": 32**-0.5 / GRANITE["attention_multiplier"],
    "o_proj|down_proj": 1 / GRANITE["residual_multiplier"],
    "^model.norm": GRANITE["embedding_multiplier"] * GRANITE["logits_scaling"],
}

YARN: Config = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL: Config = causal_lm("Ministral3", "ministral3") | DENSE | WIDE_HEADS | {"rope_parameters": YARN}


def mixtral_layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    split = split_experts(tensors, "w1", "w3", "w2")
    return {name.replace(".mlp.", ".block_sparse_moe."): values for name, values in split.items()}


FAMILIES = [
    Family("llama3", 101, LLAMA3, [{"rope_scaling": None}, {"rope_theta": 1e4}]),
    Family(
        "mistral",
        102,
        MISTRAL,
        [{"sliding_window": size} for size in (None, 43, 45)],
        llama_cpp_reading={"sliding_window": None},
    ),
    Family("mixtral", 103, MIXTRAL, [{"num_experts_per_tok": 3}], layout=mixtral_layout),
    Family(
        "granite",
        104,
        GRANITE,
        [{key: 1.0} for key in GRANITE if key.endswith(("_multiplier", "logits_scaling"))],
        gains=GRANITE_GAINS,
    ),
    Family(
        "ministral3",
        105,
        MINISTRAL,
        [{"rope_parameters": YARN | change} for change in ({"llama_4_scaling_beta": 0}, {"mscale_all_dim": 0})],
    ),
]
