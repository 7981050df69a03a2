"""A checkpoint as a GGUF file, by llama.cpp's conventions."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray

from . import Bytes, Config, Floats, Weights, vocabulary
from .weights import head_dim

Element = TypeVar("Element", bound=np.generic)
Encoded = dict[str, tuple[Format, Bytes]]
"""Matrices as rows of bytes, under their checkpoint names and in their checkpoint order."""


def tensors(config: Config, name: str, values: NDArray[Element]) -> Iterator[tuple[str, NDArray[Element]]]:
    """What becomes of one tensor of the checkpoint. Only whole rows move, so they may be encoded already."""
    if experts := re.fullmatch(r"model\.layers\.(\d+)\.block_sparse_moe\.input_linear\.weight", name):
        for part, rows in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
            yield f"blk.{experts[1]}.ffn_{part}_exps.weight", rows
        return
    for projection, heads in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        if projection in name:
            # A checkpoint rotates one half of a head against the other; GGUF rotates neighbours.
            values = values[np.arange(len(values)).reshape(config[heads], 2, -1).swapaxes(1, 2).ravel()]
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if "num_local_experts" in config else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert renamed, f"{name} has no name in GGUF"
    yield renamed, values


def add_shape(file: gguf.GGUFWriter, config: Config) -> None:
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_vocab_size(config["vocab_size"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_rope_dimension_count(head_dim(config))
    if "head_dim" in config:
        file.add_key_length(config["head_dim"])
        file.add_value_length(config["head_dim"])
    if "num_local_experts" in config:
        file.add_expert_count(config["num_local_experts"])
        file.add_expert_used_count(config["num_experts_per_tok"])
        file.add_embedding_scale(config["embedding_multiplier"])
        file.add_attention_scale(config["attention_multiplier"])
        file.add_residual_scale(config["residual_multiplier"])
        file.add_logit_scale(config["logits_scaling"])


def add_vocabulary(file: gguf.GGUFWriter, config: Config, folder: Path) -> None:
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if t in vocabulary.CONTROL_TOKENS else gguf.TokenType.NORMAL for t in tokens]
    padding = [f"[PAD{token}]" for token in range(len(tokens), config["vocab_size"])]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(tokens + padding)
    file.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    file.add_token_merges([" ".join(pair) for pair in model["merges"]])
    file.add_bos_token_id(vocabulary.BOS)
    file.add_eos_token_id(vocabulary.EOS)
    file.add_add_bos_token(False)
    file.add_chat_template(vocabulary.CHAT_TEMPLATE)


def write(
    path: Path,
    folder: Path,
    config: Config,
    weights: Weights,
    encoded: Encoded,
    rope_divisors: Floats | None = None,
) -> None:
    """Write the model whose tokenizer is in `folder`. Tensors that are not in `encoded` stay in F32."""
    file = gguf.GGUFWriter(path, config["model_type"])
    file.add_name(path.stem)
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(file, config)
    add_vocabulary(file, config, folder)
    if rope_divisors is not None:
        file.add_tensor("rope_freqs.weight", rope_divisors)
    for name, values in weights.items():
        format, data = encoded.get(name, (None, values))
        for renamed, rows in tensors(config, name, np.asarray(data)):
            file.add_tensor(renamed, np.ascontiguousarray(rows), raw_dtype=format)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
