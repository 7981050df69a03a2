"""Qwen3.8-Flash-Next and Qwen4: several residual streams, an indexer, and a table of n-grams."""

import numpy as np

from .. import Config
from . import qwen35
from .family import WIDE_HEADS, Family, Tensors
from .qwen35 import FULL, LINEAR, ROPE

COMMON: Config = {
    **qwen35.COMMON,
    **WIDE_HEADS,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1]},
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "tie_word_embeddings": False,
}

SHARDS = 4
FLASH_NEXT: Config = COMMON | {
    "model_type": "qwen4_exp_text",
    "full_attention_interval": 3,
    "layer_types": [LINEAR, LINEAR, FULL],
    "output_gate_type": "sigmoid",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [2],
    "ple_embed_dim": 64,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": SHARDS,
}

DENSE: Config = COMMON | {
    "model_type": "qwen4_text",
    "num_hidden_layers": 2,
    "mtp_num_hidden_layers": 0,
    "layer_types": [LINEAR, "indexed_attention"],
    "intermediate_size": 32,
    "indexer_compress_ratio": 3,
}


def layout(tensors: Tensors, rng: np.random.Generator) -> Tensors:
    for name in [name for name in tensors if name.endswith("ngram_embedding.weight")]:
        shards = enumerate(tensors.pop(name).chunk(SHARDS))
        tensors |= {name.replace(".weight", f".shard_{index}.weight"): shard for index, shard in shards}
    return qwen35.layout(tensors, rng)


MISREADINGS: list[Config] = [{"indexer_budget": 36}, {"indexer_compress_ratio": 2}]
GAINS: dict[str, float] = {"o_proj": 2, "hyper_connection_mixer.hc_norm": 3, "input_mix": 2}

FAMILIES = [
    Family(
        "qwen4exp",
        191,
        FLASH_NEXT,
        [*MISREADINGS, {"output_gate_type": "silu"}],
        qwen35.wrapper("Qwen4Exp", "qwen4_exp", tied=False),
        layout,
        GAINS,
        norm_offset=1,
        has_head=True,
    ),
    Family(
        "qwen4", 192, DENSE, MISREADINGS, qwen35.wrapper("Qwen4", "qwen4", tied=False), layout, GAINS, 1, has_gguf=False
    ),
]
