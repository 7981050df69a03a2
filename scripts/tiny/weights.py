"""Random weights under which every part of a model matters.

A freshly initialised model attends evenly, has norms of one and biases of zero, and so hides most mistakes.
Here each block adds about as much to the residual stream as is already in it.
"""

import numpy as np
import torch

from . import Config, Floats, Weights

ATTENTION_SPREAD = 2.0
ROUTER_SPREAD = 2.0
LOGIT_SPREAD = 2.5


def head_dim(config: Config) -> int:
    return int(config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]))


def to_bfloat16(values: Floats) -> torch.Tensor:
    return torch.from_numpy(values).to(torch.bfloat16)


def draw(config: Config, rng: np.random.Generator) -> Weights:
    """Every tensor of the model, with values that BF16 holds exactly."""
    hidden, neurons, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * head_dim(config) for heads in ("num_attention_heads", "num_key_value_heads"))
    score_spread = head_dim(config) ** 0.5 * config.get("attention_multiplier", head_dim(config) ** -0.5)
    query_gain = ATTENTION_SPREAD / score_spread
    output_gain = 1 / config.get("residual_multiplier", 1)
    embedding_gain = 1 / config.get("embedding_multiplier", 1)

    def matrix(*shape: int, gain: float = 1) -> Floats:
        return np.asarray(rng.normal(0, gain / shape[-1] ** 0.5, shape), np.float32)

    def norm() -> Floats:
        return np.asarray(rng.uniform(0.5, 1.5, hidden), np.float32)

    def attention() -> Weights:
        projections = {
            "q": (queries, hidden, query_gain),
            "k": (keys, hidden, 1),
            "v": (keys, hidden, 1),
            "o": (hidden, queries, output_gain),
        }
        tensors = {}
        for name, (rows, cols, gain) in projections.items():
            tensors[f"self_attn.{name}_proj.weight"] = matrix(rows, cols, gain=gain)
            if config["attention_bias"]:
                tensors[f"self_attn.{name}_proj.bias"] = rng.normal(0, 0.2 * gain, rows).astype(np.float32)
        return tensors

    def feed_forward() -> Weights:
        if experts := config.get("num_local_experts"):
            return {
                "block_sparse_moe.router.layer.weight": matrix(experts, hidden, gain=ROUTER_SPREAD),
                "block_sparse_moe.input_linear.weight": matrix(experts, 2 * neurons, hidden),
                "block_sparse_moe.output_linear.weight": matrix(experts, hidden, neurons, gain=output_gain),
            }
        return {
            "mlp.gate_proj.weight": matrix(neurons, hidden),
            "mlp.up_proj.weight": matrix(neurons, hidden),
            "mlp.down_proj.weight": matrix(hidden, neurons, gain=output_gain),
        }

    weights = {"model.embed_tokens.weight": matrix(vocabulary, hidden, gain=embedding_gain * hidden**0.5)}
    for layer in range(config["num_hidden_layers"]):
        norms = {"input_layernorm.weight": norm(), "post_attention_layernorm.weight": norm()}
        for name, values in (norms | attention() | feed_forward()).items():
            weights[f"model.layers.{layer}.{name}"] = values
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = matrix(vocabulary, hidden, gain=embedding_gain * hidden**0.5)

    # With tied embeddings and a positive norm, the likeliest next token would always be the last one.
    signs = rng.permutation(np.resize([-1, 1], hidden))
    logit_gain = LOGIT_SPREAD * config.get("logits_scaling", 1) / (embedding_gain * hidden**0.5)
    weights["model.norm.weight"] = (norm() * signs * logit_gain).astype(np.float32)
    return {name: to_bfloat16(values).float().numpy() for name, values in weights.items()}
