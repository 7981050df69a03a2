"""Qwen3-Next, Qwen3.5 and 3.6: Gated DeltaNet between gated attention, and a multi-token-prediction head."""

import numpy as np

from .. import Config
from .family import SHAPE, WIDE_HEADS, Family, Tensors, beside_other_towers, causal_lm, split_experts

LINEAR, FULL = "linear_attention", "full_attention"
VISION = {"model.visual.blocks.0.attn.proj.bias": (32,), "model.visual.patch_embed.proj.weight": (32, 3, 2, 2, 2)}
PREDICTOR = {f"mtp.{norm}.weight": (64,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}

ROPE = {"rope_type": "default", "rope_theta": 50000, "partial_rotary_factor": 0.25, "mrope_interleaved": True}

COMMON: Config = SHAPE | {
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "num_hidden_layers": 3,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    # With two key heads and four value heads, GGUF's order of the latter would be its own inverse.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}

DENSE: Config = {
    **COMMON,
    **WIDE_HEADS,
    "model_type": "qwen3_5_text",
    "full_attention_interval": 3,
    "layer_types": [LINEAR, LINEAR, FULL],
    "intermediate_size": 32,
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1]},
    "tie_word_embeddings": True,
}

MOE: Config = COMMON | {
    "model_type": "qwen3_5_moe_text",
    "full_attention_interval": 2,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 64,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]},
}

NEXT: Config = {
    **causal_lm("Qwen3Next", "qwen3_next"),
    **{key: value for key, value in MOE.items() if key not in ("model_type", "layer_types", "rope_parameters")},
    "full_attention_interval": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "intermediate_size": 32,
    "partial_rotary_factor": 0.25,
    "rope_theta": 50000,
    "tie_word_embeddings": False,
}


def wrapper(architecture: str, model_type: str, tied: bool) -> Config:
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "vision_config": {"model_type": model_type, "depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
    }


def layout(tensors: Tensors, rng: np.random.Generator) -> Tensors:
    floats = {name: values.float() for name, values in tensors.items() if name.endswith(("A_log", "attn.norm.weight"))}
    # A checkpoint without a whole head may still have parts of one.
    strays = {} if "mtp.pre_fc_norm_hidden.weight" in tensors else PREDICTOR
    return beside_other_towers(tensors | floats, VISION | strays, rng)


def next_layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    return split_experts(tensors, "gate_proj", "up_proj", "down_proj")


def misreadings(config: Config) -> list[Config]:
    changes: list[Config] = [{"partial_rotary_factor": 1.0}, {"rope_theta": 1e4}]
    return [{"rope_parameters": config["rope_parameters"] | change} for change in changes]


FAMILIES = [
    Family(
        "qwen35",
        121,
        DENSE,
        misreadings(DENSE),
        wrapper("Qwen3_5", "qwen3_5", tied=True),
        layout,
        gains={"o_proj": 2},
        norm_offset=1,
        has_head=True,
    ),
    Family(
        "qwen35moe",
        122,
        MOE,
        misreadings(MOE),
        wrapper("Qwen3_5Moe", "qwen3_5_moe", tied=False),
        layout,
        gains={"o_proj": 2},
        norm_offset=1,
    ),
    Family("qwen3next", 123, NEXT, [{"rope_theta": 1e3}], None, next_layout, {"o_proj": 2}, 1, has_head=True),
]
