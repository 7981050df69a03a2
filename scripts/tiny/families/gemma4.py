"""Gemma 4: a dense model with the features of E2B, and a mixture with those of 26B-A4B."""

import numpy as np

from .. import Config, vocabulary
from .family import SHAPE, WIDE_HEADS, Family, Tensors, beside_other_towers

LOCAL, GLOBAL = "sliding_attention", "full_attention"
VISION: dict[str, tuple[int, ...]] = {
    "model.embed_vision.embedding_projection.weight": (64, 32),
    "model.vision_tower.encoder.layers.0.input_layernorm.weight": (32,),
}
AUDIO: dict[str, tuple[int, ...]] = {
    "model.audio_tower.output_proj.bias": (32,),
    "model.audio_tower.layers.0.self_attn.q_proj.input_max": (),
}

ROPE = {
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    LOCAL: {"rope_type": "default", "rope_theta": 1e4},
}

COMMON: Config = SHAPE | {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 20,
    "rope_parameters": ROPE,
    "final_logit_softcapping": 10.0,
    "vocab_size_per_layer_input": vocabulary.SIZE,
    "tie_word_embeddings": True,
}

DENSE: Config = COMMON | {
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "intermediate_size": 32,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "use_bidirectional_attention": None,
}

MOE: Config = {
    **COMMON,
    **WIDE_HEADS,
    "layer_types": [LOCAL, GLOBAL],
    "num_kv_shared_layers": 0,
    "intermediate_size": 64,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "use_bidirectional_attention": "vision",
}

TOWER: Config = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPER: Config = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "vision_config": TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "intermediate_size": 32},
    "audio_config": None,
}

MISREADINGS: list[Config] = [
    {"final_logit_softcapping": None},
    {"sliding_window": 19},
    {"sliding_window": 21},
    {"hidden_activation": "silu"},
    {"rope_parameters": ROPE | {GLOBAL: ROPE[GLOBAL] | {"partial_rotary_factor": 1.0}}},
    {"rope_parameters": ROPE | {LOCAL: ROPE[LOCAL] | {"rope_theta": 1e6}}},
]

# The model scales its embeddings up and its router's input down, and does not scale attention scores.
GAINS = {"embed_tokens": 1 / 8, "^model.norm": 8, "router.scale": 8, "q_norm": 1 / 12}


def dense_layout(tensors: Tensors, rng: np.random.Generator) -> Tensors:
    """A layer that borrows its keys and values still has the tensors that would make them."""
    unused = {
        f"model.language_model.layers.{layer}.self_attn.{part}.weight": tuple(
            tensors[f"model.layers.{lender}.self_attn.{part}.weight"].shape
        )
        for layer, lender in ((3, 1), (4, 2))
        for part in ("k_proj", "v_proj", "k_norm")
    }
    return beside_other_towers(tensors, VISION | AUDIO | unused, rng)


FAMILIES = [
    Family(
        "gemma4",
        131,
        DENSE,
        MISREADINGS,
        WRAPPER | {"audio_config": TOWER | {"model_type": "gemma4_audio", "output_proj_dims": 32}},
        dense_layout,
        GAINS,
    ),
    Family(
        "gemma4moe", 132, MOE, MISREADINGS, WRAPPER, lambda text, rng: beside_other_towers(text, VISION, rng), GAINS
    ),
]

ASSISTANT = Family(
    "gemma4-assistant",
    133,
    DENSE
    | {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "layer_types": [LOCAL, GLOBAL],
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    },
    [],
    {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": DENSE["hidden_size"],
        "use_ordered_embeddings": False,
        "tie_word_embeddings": True,
    },
    gains=GAINS,
)
"""It drafts for the dense model."""
