"""Mamba-2 hybrids: Nemotron-H, whose layers are each one block, and Granite 4."""

import numpy as np

from .. import Config
from .family import WIDE_HEADS, Family, Tensors, causal_lm
from .llama import GRANITE, GRANITE_GAINS

NEMOTRON: Config = {
    **causal_lm("NemotronH", "nemotron_h"),
    **WIDE_HEADS,
    "hybrid_override_pattern": "M-M*-",
    "num_hidden_layers": 5,
    "intermediate_size": 64,
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 16,
    "use_conv_bias": True,
    "tie_word_embeddings": False,
}

NEMOTRON_MOE: Config = NEMOTRON | {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

GRANITE_HYBRID: Config = {
    **GRANITE,
    **causal_lm("GraniteMoeHybrid", "granitemoehybrid"),
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 16,
    "mamba_conv_bias": True,
}


def nemotron_layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    published: Tensors = {}
    for own, values in tensors.items():
        name = own.replace("model.", "backbone.", 1)
        parent, last = name.rsplit(".", 1)
        if parent.endswith("experts"):
            published |= {f"{parent}.{index}.{last}.weight": one for index, one in enumerate(values)}
        else:
            published[name] = values
    return published


def granite_layout(tensors: Tensors, _: np.random.Generator) -> Tensors:
    for ours, published in (
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        ("router.weight", "router.layer.weight"),
    ):
        tensors = {name.replace(ours, published): values for name, values in tensors.items()}
    return tensors


GAINS = {r"\.gate\.": 0.5, "experts.down_proj": 0.4, "o_proj": 2}

FAMILIES = [
    Family("nemotronh", 181, NEMOTRON, [{"mlp_hidden_act": "relu"}], layout=nemotron_layout, gains=GAINS),
    Family("nemotronhmoe", 182, NEMOTRON_MOE, [{"routed_scaling_factor": 1.0}], layout=nemotron_layout, gains=GAINS),
    Family(
        "granitehybrid",
        183,
        GRANITE_HYBRID,
        [{"position_embedding_type": "rope"}, {"residual_multiplier": 1.0}],
        layout=granite_layout,
        gains=GRANITE_GAINS | {"out_proj|output_linear": 1 / GRANITE["residual_multiplier"], "o_proj": 2},
    ),
]
