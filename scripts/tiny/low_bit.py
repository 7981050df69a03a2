"""Two Llamas, with a matrix in each of the formats that `tiny-mixed.gguf` lacks."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
import torch
from gguf import GGMLQuantizationType as Format

from . import ASSETS, Config, blocks, checkpoint, export, ggml, weights
from .ggml import Kind
from .reference import KEPT, SHORT_TOKENS, Reference

CONFIG: Config = checkpoint.BASE | {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "tie_word_embeddings": False,
}

LAYERS = {
    "self_attn.q_proj": (Format.IQ2_XXS, Format.Q4_1),
    "self_attn.k_proj": (Format.Q5_1, Format.IQ3_XXS),
    "self_attn.v_proj": (Format.Q5_K, Format.IQ4_NL),
    "self_attn.o_proj": (Format.IQ4_XS, Format.IQ2_S),
    "mlp.gate_proj": (Format.IQ1_S, Format.IQ2_XS),
    "mlp.up_proj": (Format.Q2_K, Format.IQ1_M),
    "mlp.down_proj": (Format.MXFP4, Format.IQ3_S),
}
"""Each matrix's format in the first layer and in the second. The down matrices are cut into clusters."""

FORMATS: dict[str, blocks.AnyFormat] = {"model.embed_tokens.weight": Format.Q2_K, "lm_head.weight": Format.Q3_K} | {
    f"model.layers.{layer}.{name}.weight": format
    for name, by_layer in LAYERS.items()
    for layer, format in enumerate(by_layer)
}

TERNARY_FORMATS: dict[str, blocks.AnyFormat] = {
    "model.embed_tokens.weight": Kind.Q2_0,
    "lm_head.weight": Kind.NVFP4,
} | {
    f"model.layers.{layer}.{name}.weight": list(Kind)[(index + 2 * layer) % len(Kind)]
    for index, name in enumerate(LAYERS)
    for layer in range(2)
}
"""The formats that models are trained in. llama.cpp quantizes these matrices; the others are random blocks."""


def make(name: str, formats: dict[str, blocks.AnyFormat], seed: int) -> None:
    ggml.register()
    rng = np.random.default_rng(seed)
    values, encoded = weights.draw(CONFIG, rng), {}
    for key, format in formats.items():
        rows, cols = values[key].shape
        if isinstance(format, Kind):
            data = ggml.encode(values[key], format)
        else:
            data = blocks.draw(format, rows, cols, float(values[key].std()), rng)
        values[key], encoded[key] = blocks.decode(data, format), (cast(Format, format), data)
    with TemporaryDirectory() as scratch:
        checkpoint.save(Path(scratch), CONFIG, {key: torch.from_numpy(v) for key, v in values.items()})
        export.write(ASSETS / f"{name}.gguf", Path(scratch), CONFIG, values, encoded)
        expected = ASSETS / f"{name}.expected.safetensors"
        Reference(Path(scratch)).save_expected(expected, 0.25, rng, SHORT_TOKENS, KEPT)
