"""What sets one family's model apart, and the parts of a layout that families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from .. import ASSETS, Config, vocabulary
from ..checkpoint import SPECIAL_TOKENS

Tensors = dict[str, torch.Tensor]
Layout = Callable[[Tensors, np.random.Generator], Tensors]
"""Turns the parameters of a text model in `transformers` into the tensors of its checkpoint."""

SHAPE: Config = SPECIAL_TOKENS | {
    "vocab_size": vocabulary.SIZE,
    "max_position_embeddings": 1024,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
WIDE_HEADS: Config = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
"""For the families whose heads need not add up to the hidden size."""


@dataclass(frozen=True)
class Family:
    name: str
    seed: int
    config: Config
    """The text model's."""
    misreadings: list[Config]
    """Changes to `config`, each of which has to move the logits."""
    wrapper: Config | None = None
    """The rest of a multimodal model's config."""
    layout: Layout | None = None
    gains: dict[str, float] = field(default_factory=dict)
    """Factors for the parameters whose names match each pattern."""
    norm_offset: float = 0
    """What the model adds to the weights of its norms."""
    greedy_margin: float = 0.05
    has_gguf: bool = True
    has_head: bool = False
    shaped_like: Config | None = None
    """If `transformers` lacks the family, a config of another whose tensors have the same shapes."""
    llama_cpp_reading: Config = field(default_factory=dict)
    """Changes to `config` that stand for what llama.cpp leaves out."""
    llama_cpp_tolerance: float = 3e-3
    """llama.cpp has GELU in half precision, and may round the input of an F16 matrix to it."""

    @property
    def folder(self) -> Path:
        return ASSETS / "families" / self.name

    def published_config(self, changes: Config) -> Config:
        config = self.config | changes
        return self.wrapper | {"text_config": config} if self.wrapper else config


def causal_lm(architecture: str, model_type: str) -> Config:
    return SHAPE | {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
    }


def split_experts(tensors: Tensors, gate: str, up: str, down: str) -> Tensors:
    """A matrix for each expert, where `transformers` stacks them."""
    split = {}
    for name, values in tensors.items():
        parent, _, stack = name.rpartition(".")
        if stack == "gate_up_proj":
            parts = dict(zip((gate, up), values.chunk(2, dim=1), strict=True))
        elif stack == "down_proj":
            parts = {down: values}
        else:
            split[name] = values
            continue
        split |= {f"{parent}.{i}.{part}.weight": one for part, each in parts.items() for i, one in enumerate(each)}
    return split


def beside_other_towers(tensors: Tensors, strays: dict[str, tuple[int, ...]], rng: np.random.Generator) -> Tensors:
    """The text model as a multimodal checkpoint names it, and tensors of these shapes that it does not use."""
    text = {re.sub(r"^model\.", "model.language_model.", name): values for name, values in tensors.items()}
    return text | {name: torch.from_numpy(rng.normal(0, 1, shape)).bfloat16() for name, shape in strays.items()}
