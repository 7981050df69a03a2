"""Write the tiny seeded models in assets/, and what `transformers`, PyTorch and `gguf` make of them."""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.numpy
import torch
from gguf import GGMLQuantizationType as Format
from tiny import ASSETS, Config, Weights, blocks, checkpoint, export, low_bit, weights
from tiny.checkpoint import BASE, save_json
from tiny.command import chosen
from tiny.families import FAMILIES
from tiny.families.heads import make_assistant
from tiny.families.make import make_family
from tiny.reference import Reference
from tiny.sparse import models as sparse

LLAMA: Config = BASE | {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 256,
    "vocab_size": 330,
    "num_attention_heads": 8,
    "head_dim": 48,
    "attention_bias": True,
    "tie_word_embeddings": False,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}

ROPE_VARIANTS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
}

GRANITE: Config = BASE | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-6,
    "rope_theta": 50000.0,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
}

MIXED: Config = BASE | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}

MIXED_FORMATS = {
    "self_attn.q_proj": (Format.Q4_K, Format.Q5_0),
    "self_attn.k_proj": (Format.Q8_0, Format.Q4_0),
    "self_attn.v_proj": (Format.Q6_K, Format.F16),
    "self_attn.o_proj": (Format.Q4_0, Format.Q8_0),
    "mlp.gate_proj": (Format.Q4_K, Format.Q5_0),
    "mlp.up_proj": (Format.Q4_K, Format.Q4_0),
    "mlp.down_proj": (Format.Q4_K, Format.Q6_K),
}
"""Each matrix's format in the first layer and in the second."""


def save_checkpoint(folder: Path, config: Config, tensors: dict[str, torch.Tensor]) -> Reference:
    checkpoint.save(folder, config, tensors)
    return Reference(folder)


def make_model(name: str, config: Config, seed: int) -> list[int]:
    """Write a BF16 checkpoint and its GGUF twin; return the tokens of the expected logits."""
    folder, rng = ASSETS / name, np.random.default_rng(seed)
    values = weights.draw(config, rng)
    reference = save_checkpoint(folder, config, {key: weights.to_bfloat16(v) for key, v in values.items()})
    encoded = {
        key: (Format.BF16, blocks.encode_like(matrix, Format.BF16, rng))
        for key, matrix in values.items()
        if matrix.ndim > 1 and "router" not in key
    }
    divisors = reference.rope_divisors() if config["rope_scaling"] else None
    export.write(ASSETS / f"{name}.gguf", folder, config, values, encoded, divisors)
    return reference.save_expected(folder / "expected.safetensors", 0.05, rng)


def make_rope_variants(original: Path, tokens: list[int]) -> None:
    for name, scaling in ROPE_VARIANTS.items():
        folder = original / "variants" / name
        save_json(folder / "config.json", LLAMA | {"rope_scaling": scaling})
        with TemporaryDirectory() as scratch:
            shutil.copy(folder / "config.json", scratch)
            shutil.copy(original / "model.safetensors", scratch)
            logits, _ = Reference(Path(scratch)).run(tokens)
        expected = {"tokens": np.array(tokens, np.int32), "logits": logits[-8:]}
        safetensors.numpy.save_file(expected, folder / "expected.safetensors")


def make_mixed(seed: int) -> None:
    rng = np.random.default_rng(seed)
    formats = {"model.embed_tokens.weight": Format.Q6_K} | {
        f"model.layers.{layer}.{name}.weight": format
        for name, by_layer in MIXED_FORMATS.items()
        for layer, format in enumerate(by_layer)
    }
    values: Weights = weights.draw(MIXED, rng)
    encoded = {key: (format, blocks.encode_like(values[key], format, rng)) for key, format in formats.items()}
    values |= {key: blocks.decode(data, format) for key, (format, data) in encoded.items()}
    with TemporaryDirectory() as scratch:
        reference = save_checkpoint(Path(scratch), MIXED, {key: torch.from_numpy(v) for key, v in values.items()})
        export.write(ASSETS / "tiny-mixed.gguf", Path(scratch), MIXED, values, encoded)
        # The wider margin leaves room for 8-bit activations.
        reference.save_expected(ASSETS / "tiny-mixed.expected.safetensors", 0.25, rng)


MAKERS: dict[str, Callable[[], object]] = {
    "blocks": lambda: blocks.make_blocks(seed=1),
    "tiny-llama": lambda: make_rope_variants(ASSETS / "tiny-llama", make_model("tiny-llama", LLAMA, seed=2)),
    "tiny-granite": lambda: make_model("tiny-granite", GRANITE, seed=3),
    "tiny-mixed": lambda: make_mixed(seed=4),
    "tiny-low-bit": lambda: low_bit.make("tiny-low-bit", low_bit.FORMATS, seed=5),
    "tiny-ternary": lambda: low_bit.make("tiny-ternary", low_bit.TERNARY_FORMATS, seed=6),
    "sparse": sparse.make_all,
    **{name: partial(make_family, family) for name, family in FAMILIES.items()},
    "gemma4-assistant": make_assistant,
}


def main() -> None:
    for name in chosen(argparse.ArgumentParser(description=__doc__), MAKERS).names:
        MAKERS[name]()


if __name__ == "__main__":
    main()
