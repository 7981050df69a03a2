"""Write a seeded GGUF file with the shape of Qwen3.6-35B-A3B and the types of a Q4_K_M file: 21 GB of nonsense.

docs/synthetic-models.md explains how it is built, and where it may flatter an engine.
"""

import argparse
import math
import shutil
import string
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import ArrayLike, NDArray

LAYERS, HIDDEN, VOCABULARY = 40, 2048, 248_320
EXPERTS, ACTIVE, NEURONS = 256, 8, 512
HEADS, KV_HEADS, HEAD, ATTENTION_INTERVAL = 16, 2, 256, 4
KEY_HEADS, VALUE_HEADS, STATE, TAPS = 16, 32, 128, 4

WORDS = range(256, 248_044)
"""The tokens between the single bytes and the control tokens."""
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# The residual stream is a slice for each layer's mixer to write, then the topics, then the token's code.
SLICE, TOPIC, BLOCK = 32, 64, 256
TOPICS = [(VOCABULARY, 0.15), (VOCABULARY, 0.15), (1024, 0.14), (256, 0.1), (32, 0.06), (2, 0.11), (2, 0.11), (1, 0.07)]
"""How many neighbouring tokens share each topic, and its share of the variance of a router's scores."""
CODE_SHARE, MIXER_SHARE = 0.07, 0.04
DRIFT = 0.03
"""The size of what a block adds to the rest of the stream, where an embedding's values have a size of 1."""

CHUNK_ROWS = 4096
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Tensor:
    name: str
    format: Format
    shape: tuple[int, ...]
    rows: Callable[[NDArray[np.int64]], NDArray[Any]]
    """Makes the rows with these indices."""

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.format))

    def chunks(self) -> Iterator[NDArray[Any]]:
        count = math.prod(self.shape[:-1])
        for start in range(0, count, CHUNK_ROWS):
            yield self.rows(np.arange(start, min(start + CHUNK_ROWS, count)))


def floats(name: str, values: ArrayLike) -> Tensor:
    array = np.asarray(values, "<f4")
    return Tensor(name, Format.F32, array.shape, lambda rows: np.atleast_2d(array)[rows])


def set_spread(blocks: Bytes, format: Format, spread: ArrayLike) -> Bytes:
    """Scale blocks of random codes so that their weights centre on 0, with this standard deviation."""
    deviation = np.asarray(spread)
    if format == Format.Q4_K:
        # A step, the step that is subtracted, and 1 for each of the eight scales and minima.
        blocks[..., :4] = (deviation[..., None] * [1, 7.5] / np.arange(16).std()).astype("<f2").view(np.uint8)
        blocks[..., 4:16] = np.array([1] * 8 + [0x11] * 4, np.uint8)
    else:
        blocks[..., 192:208] = 1
        blocks[..., 208:] = (deviation[..., None] / np.arange(64).std()).astype("<f2").view(np.uint8)
    return blocks


def q4_k_codes_as_q6_k(codes: Bytes) -> Bytes:
    """The codes of Q6_K blocks whose weights are in proportion to those of Q4_K blocks."""
    pairs = codes.reshape(-1, 4, 1, 32)
    wide = (np.concatenate([pairs & 15, pairs >> 4], axis=2) * 4 + 2).reshape(-1, 2, 4, 32)
    low = wide[:, :, :2] & 15 | wide[:, :, 2:] << 4
    high = np.bitwise_or.reduce(wide >> 4 << np.array([[0], [2], [4], [6]], np.uint8), axis=2)
    return np.concatenate([low.reshape(-1, 128), high.reshape(-1, 64)], axis=1)


class Weights:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.Generator(np.random.SFC64(seed))
        self.codes = self.noise(VOCABULARY, BLOCK // 2)

    def noise(self, *shape: int) -> Bytes:
        size = math.prod(shape)
        return np.asarray(self.rng.bit_generator.random_raw(-(-size // 8))).view(np.uint8)[:size].reshape(shape)

    def blocks(self, format: Format, rows: int, columns: int) -> Bytes:
        return self.noise(rows, columns // BLOCK, gguf.GGML_QUANT_SIZES[format][1])

    def matrix(self, name: str, *shape: int, gain: ArrayLike = 1, format: Format = Format.Q4_K) -> Tensor:
        """`gain` is the size of all outputs, or of each, for inputs of size 1."""
        spreads = np.broadcast_to(gain, shape[-2]) / math.sqrt(shape[-1])

        def rows(indices: NDArray[np.int64]) -> Bytes:
            return set_spread(self.blocks(format, len(indices), shape[-1]), format, spreads[indices % shape[-2], None])

        return Tensor(f"{name}.weight", format, shape, rows)

    def embeddings(self) -> Tensor:
        tables = [self.noise(VOCABULARY // run + 2, TOPIC // 2) for run, _ in TOPICS]
        first = LAYERS * SLICE // BLOCK

        def rows(tokens: NDArray[np.int64]) -> Bytes:
            # Topics of one length change at different tokens.
            topics = [tables[i][(tokens + i % 2) // run] for i, (run, _) in enumerate(TOPICS)]
            blocks = self.blocks(Format.Q4_K, len(tokens), HIDDEN)
            blocks[:, first:, 16:] = np.hstack([*topics, self.codes[tokens]]).reshape(len(tokens), -1, BLOCK // 2)
            spreads = np.zeros(blocks.shape[:2])
            spreads[:, first:-1] = 1
            spreads[:, -1] = (tokens >= WORDS.start) & (tokens < WORDS.stop)
            return set_spread(blocks, Format.Q4_K, spreads)

        return Tensor("token_embd.weight", Format.Q4_K, (VOCABULARY, HIDDEN), rows)

    def output(self) -> Tensor:
        """A word's row matches the code of the word before it. After any other token, the context picks a word."""

        def rows(tokens: NDArray[np.int64]) -> Bytes:
            blocks = self.blocks(Format.Q6_K, len(tokens), HIDDEN)
            blocks[:, -1, :192] = q4_k_codes_as_q6_k(self.codes[np.where(tokens == WORDS[0], WORDS[-1], tokens - 1)])
            is_word = (tokens >= WORDS.start) & (tokens < WORDS.stop)
            return set_spread(blocks, Format.Q6_K, np.outer(is_word, [0.02] * (HIDDEN // BLOCK - 1) + [0.1]))

        return Tensor("output.weight", Format.Q6_K, (VOCABULARY, HIDDEN), rows)

    def router(self, name: str, own: slice) -> Tensor:
        variances = np.zeros(HIDDEN)
        variances[own] = MIXER_SHARE / SLICE
        variances[LAYERS * SLICE : -BLOCK] = np.repeat([share / TOPIC for _, share in TOPICS], TOPIC)
        variances[-BLOCK:] = CODE_SHARE / BLOCK

        def rows(experts: NDArray[np.int64]) -> NDArray[np.float32]:
            return np.asarray(self.rng.normal(0, np.sqrt(variances), (len(experts), HIDDEN)), "<f4")

        return Tensor(f"{name}.weight", Format.F32, (EXPERTS, HIDDEN), rows)

    def attention(self, block: str, wide: Format, gains: NDArray[np.float64]) -> Iterator[Tensor]:
        yield self.matrix(f"{block}.attn_q", 2 * HEADS * HEAD, HIDDEN)
        yield self.matrix(f"{block}.attn_k", KV_HEADS * HEAD, HIDDEN)
        yield self.matrix(f"{block}.attn_v", KV_HEADS * HEAD, HIDDEN, format=wide)
        yield floats(f"{block}.attn_q_norm.weight", np.full(HEAD, 2))
        yield floats(f"{block}.attn_k_norm.weight", np.ones(HEAD))
        yield self.matrix(f"{block}.attn_output", HIDDEN, HEADS * HEAD, gain=2.5 * gains)

    def delta_net(self, block: str, wide: Format, gains: NDArray[np.float64]) -> Iterator[Tensor]:
        values, channels = VALUE_HEADS * STATE, (2 * KEY_HEADS + VALUE_HEADS) * STATE
        yield self.matrix(f"{block}.attn_qkv", channels, HIDDEN, format=wide)
        yield self.matrix(f"{block}.attn_gate", values, HIDDEN)
        yield floats(f"{block}.ssm_conv1d.weight", self.rng.normal(0, TAPS**-0.5, (channels, TAPS)))
        yield self.matrix(f"{block}.ssm_alpha", VALUE_HEADS, HIDDEN)
        yield self.matrix(f"{block}.ssm_beta", VALUE_HEADS, HIDDEN)
        yield floats(f"{block}.ssm_a", -np.geomspace(0.02, 2, VALUE_HEADS))
        yield floats(f"{block}.ssm_dt.bias", np.zeros(VALUE_HEADS))
        yield floats(f"{block}.ssm_norm.weight", np.ones(STATE))
        yield self.matrix(f"{block}.ssm_out", HIDDEN, values, gain=1.7 * gains)

    def layer(self, layer: int) -> Iterator[Tensor]:
        block, own = f"blk.{layer}", slice(layer * SLICE, (layer + 1) * SLICE)
        # Q4_K_M spends more bits on the first and last eighths of the layers, and on a third of the rest.
        eighth = LAYERS // 8
        wide = Format.Q4_K if eighth <= layer < LAYERS - eighth and (layer - eighth) % 3 < 2 else Format.Q6_K
        gains = np.full(HIDDEN, DRIFT)
        gains[own] = 1
        yield floats(f"{block}.attn_norm.weight", np.ones(HIDDEN))
        yield from (self.delta_net if (layer + 1) % ATTENTION_INTERVAL else self.attention)(block, wide, gains)
        yield floats(f"{block}.post_attention_norm.weight", np.ones(HIDDEN))
        yield self.router(f"{block}.ffn_gate_inp", own)
        yield floats(f"{block}.ffn_gate_inp_shexp.weight", self.rng.normal(0, HIDDEN**-0.5, HIDDEN))
        for kind, count in (("exps", (EXPERTS,)), ("shexp", ())):
            yield self.matrix(f"{block}.ffn_gate_{kind}", *count, NEURONS, HIDDEN)
            yield self.matrix(f"{block}.ffn_up_{kind}", *count, NEURONS, HIDDEN)
            yield self.matrix(f"{block}.ffn_down_{kind}", *count, HIDDEN, NEURONS, gain=2 * DRIFT, format=wide)

    def tensors(self, layers: int) -> list[Tensor]:
        ends = [self.output(), floats("output_norm.weight", np.ones(HIDDEN)), self.embeddings()]
        return ends + [tensor for layer in range(layers) for tensor in self.layer(layer)]


def add_shape(file: gguf.GGUFWriter, layers: int) -> None:
    file.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    file.add_block_count(layers)
    file.add_context_length(262_144)
    file.add_embedding_length(HIDDEN)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_full_attention_interval(ATTENTION_INTERVAL)
    file.add_head_count(HEADS)
    file.add_head_count_kv(KV_HEADS)
    file.add_key_length(HEAD)
    file.add_value_length(HEAD)
    file.add_rope_freq_base(1e7)
    file.add_rope_dimension_count(HEAD // 4)
    file.add_rope_dimension_sections([11, 11, 10, 0])
    file.add_ssm_conv_kernel(TAPS)
    file.add_ssm_state_size(STATE)
    file.add_ssm_group_count(KEY_HEADS)
    file.add_ssm_time_step_rank(VALUE_HEADS)
    file.add_ssm_inner_size(VALUE_HEADS * STATE)
    file.add_expert_count(EXPERTS)
    file.add_expert_used_count(ACTIVE)
    file.add_expert_feed_forward_length(NEURONS)
    file.add_expert_shared_feed_forward_length(NEURONS)


def add_tokenizer(file: gguf.GGUFWriter) -> None:
    """Byte-level BPE. Its words are all runs of two and of three letters, and half of those of four."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single_bytes = [chr(point) for point in (*printable, *range(256, 512 - len(printable)))]
    letters = string.ascii_lowercase
    pairs = list(product("Ġ" + letters, letters))
    merges = pairs + [(a + b, c) for (a, b), c in product(pairs, letters)]
    fours = [(a + b, c + d) for (a, b), c, d in product(pairs, letters, letters)]
    merges += [fours[i] for i in np.random.default_rng(0).permutation(len(fours))[: len(WORDS) - len(merges)]]
    padding = [f"[PAD{token}]" for token in range(WORDS.stop + len(CONTROL), VOCABULARY)]
    kinds = gguf.TokenType
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("qwen35")
    file.add_token_list(single_bytes + ["".join(merge) for merge in merges] + CONTROL + padding)
    file.add_token_types([kinds.NORMAL] * WORDS.stop + [kinds.CONTROL] * len(CONTROL) + [kinds.UNUSED] * len(padding))
    file.add_token_merges([" ".join(merge) for merge in merges])
    file.add_bos_token_id(WORDS.stop)
    file.add_eos_token_id(WORDS.stop + 2)
    file.add_add_bos_token(False)
    file.add_chat_template(TEMPLATE)


def write(path: Path, name: str, layers: int, tensors: list[Tensor]) -> None:
    file = gguf.GGUFWriter(path, "qwen35moe")
    file.add_name(name)
    file.add_description("Synthetic: seeded random weights in the shape of Qwen3.6-35B-A3B, for timing only")
    add_shape(file, layers)
    add_tokenizer(file)
    for tensor in tensors:
        file.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.format)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    file.close()
    # The writer would take a tensor only whole.
    with path.open("ab") as data:
        for tensor in tensors:
            file.write_padding(data, data.tell())
            written = sum(data.write(chunk.data) for chunk in tensor.chunks())
            assert written == tensor.size, tensor.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, help="where synthetic35b-Q4_K_M.gguf goes")
    parser.add_argument(
        "--layers", type=int, default=LAYERS, choices=range(1, LAYERS + 1), metavar="N", help="the first N"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    name = "synthetic35b" + (f"-{args.layers}layers" if args.layers < LAYERS else "")
    target, partial = (args.dir / f"{name}-Q4_K_M.{end}" for end in ("gguf", "partial"))
    tensors = Weights(args.seed).tensors(args.layers)
    args.dir.mkdir(parents=True, exist_ok=True)
    size, free = sum(tensor.size for tensor in tensors), shutil.disk_usage(args.dir).free
    if size > free:
        sys.exit(f"{target} needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: make room, or pass --layers")
    try:
        write(partial, name, args.layers, tensors)
        print(partial.replace(target))
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
