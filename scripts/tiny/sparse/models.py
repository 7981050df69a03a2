"""One model of each sparse family, and two of PowerInfer's files."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Format

from .. import ASSETS, Config, checkpoint
from ..reference import SHORT_TOKENS
from ..weights import to_bfloat16
from . import powerinfer, weights
from .arithmetic import Rules
from .reference import Reference

MARGIN = 0.006
"""Several times what a KV cache in half precision moves a score, as a share of the scores' spread."""
QUANTIZED_MARGIN = 0.02
"""The same for 8-bit activations."""

RELU_LLAMA: Config = checkpoint.BASE | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 256,
    "hidden_act": "relu",
}
BAMBOO: Config = RELU_LLAMA | {"architectures": ["BambooForCausalLM"], "model_type": "bamboo", "sliding_window": 4096}
TURBOSPARSE: Config = BAMBOO | {"num_hidden_layers": 3, "sliding_window": 44, "tie_word_embeddings": False}
MIXTRAL: Config = RELU_LLAMA | {
    "architectures": ["TurboSparseMixtralForCausalLM"],
    "model_type": "turbosparsemixtral",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_theta": 1e6,
    "sliding_window": None,
}
PROSPARSE: Config = RELU_LLAMA | {
    "architectures": ["SparseLlamaForCausalLM"],
    "model_type": "sparsellama",
    "hidden_act": "fatrelu",
    "hidden_act_param": 0.6,
}
PROSPARSE_VARIANTS = {
    "shiftrelu": (PROSPARSE | {"hidden_act": "shiftrelu", "hidden_act_param": 0.6}, Rules("shiftrelu", 0.6)),
    "relullama": (RELU_LLAMA, Rules("relu")),
}


def make_folder(name: str, config: Config, rules: Rules, ranks: list[int], seed: int) -> tuple[Reference, list[int]]:
    folder, rng = ASSETS / name, np.random.default_rng(seed)
    reference = Reference(config, weights.draw(config, ranks, rng), rules)
    checkpoint.save(folder, config, {key: to_bfloat16(values) for key, values in reference.weights.items()})
    return reference, reference.save_expected(folder / "expected.safetensors", MARGIN, rng)


def make_prosparse(seed: int) -> None:
    rules = Rules("fatrelu", PROSPARSE["hidden_act_param"])
    reference, tokens = make_folder("tiny-prosparse", PROSPARSE, rules, [], seed)
    for name, (config, rules) in PROSPARSE_VARIANTS.items():
        folder = ASSETS / "tiny-prosparse" / "variants" / name
        checkpoint.save_json(folder / "config.json", config)
        replace(reference, config=config, rules=rules).save(folder / "expected.safetensors", tokens, kept=8)


def make_powerinfer(name: str, config: Config, rules: Rules, format: Format, seed: int) -> None:
    """PowerInfer's files have an output matrix of their own, and no sliding window."""
    config, rng = config | {"tie_word_embeddings": False, "sliding_window": None}, np.random.default_rng(seed)
    drawn = weights.draw(config, [32, 48], rng)
    stored = powerinfer.write(ASSETS / f"{name}.powerinfer.gguf", config, drawn, format, rules.threshold)
    reference = Reference(config, stored, replace(rules, predictor="residual", inclusive=True))
    path = ASSETS / f"{name}.powerinfer.expected.safetensors"
    if format == Format.F16:
        reference.save_expected(path, MARGIN, rng)
    else:
        # No greedy continuation this long stays clear of the wider margin.
        reference.save(path, reference.extend([], SHORT_TOKENS, QUANTIZED_MARGIN, rng))


def make_all() -> None:
    make_folder("tiny-turbosparse", TURBOSPARSE, Rules("drelu", predictor="residual"), [32, 41, 64], seed=5)
    make_folder("tiny-bamboo", BAMBOO, Rules("drelu"), [], seed=6)
    make_folder("tiny-turbosparse-mixtral", MIXTRAL, Rules("drelu", predictor="normed"), [32, 32], seed=7)
    make_prosparse(seed=8)
    make_powerinfer("tiny-bamboo", BAMBOO, Rules("drelu"), Format.F16, seed=9)
    make_powerinfer("tiny-relu", RELU_LLAMA, Rules("relu", threshold=0.25), Format.Q4_0, seed=10)
