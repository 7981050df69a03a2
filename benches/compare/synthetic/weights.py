"""Random weights, whose embeddings and routers make experts repeat as a real model's do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import ArrayLike, NDArray

from .tensors import Bytes, Tensor, floats, q4_k_codes_as_q6_k, set_spread
from .tokenizer import words

# The residual stream is a slice for each layer's mixer to write, then the topics, then the token's code.
SLICE, TOPIC, BLOCK = 32, 64, 256
ALL = 1 << 20
TOPICS = [(ALL, 0.15), (ALL, 0.15), (1024, 0.14), (256, 0.1), (32, 0.06), (2, 0.11), (2, 0.11), (1, 0.07)]
"""How many neighbouring tokens share each topic, and its share of the variance of a router's scores."""
CODE_SHARE, MIXER_SHARE = 0.07, 0.04
DRIFT = 0.03
"""The size of what a block adds to the rest of the stream, where an embedding's values have a size of 1."""

FALLBACKS = {Format.Q4_K: Format.Q5_0, Format.Q6_K: Format.Q8_0}
"""What llama.cpp's quantizer gives a matrix whose rows are not whole blocks."""


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    vocabulary: int
    experts: int
    active: int
    neurons: int
    shared: int


class Weights:
    def __init__(self, size: Size, seed: int) -> None:
        self.size, self.words = size, words(size.vocabulary)
        self.slices = size.hidden - len(TOPICS) * TOPIC - BLOCK
        self.rng = np.random.Generator(np.random.SFC64(seed))
        self.codes = self.noise(size.vocabulary, BLOCK // 2)

    def noise(self, *shape: int) -> Bytes:
        size = math.prod(shape)
        return np.asarray(self.rng.bit_generator.random_raw(-(-size // 8))).view(np.uint8)[:size].reshape(shape)

    def blocks(self, format: Format, rows: int, columns: int) -> Bytes:
        weights, size = gguf.GGML_QUANT_SIZES[format]
        return self.noise(rows, columns // weights, size)

    def matrix(self, name: str, *shape: int, gain: ArrayLike = 1, format: Format = Format.Q4_K) -> Tensor:
        """`gain` is the size of all outputs, or of each, for inputs of size 1."""
        format = FALLBACKS[format] if shape[-1] % BLOCK else format
        spreads = np.broadcast_to(gain, shape[-2]) / math.sqrt(shape[-1])

        def rows(indices: NDArray[np.int64]) -> Bytes:
            return set_spread(self.blocks(format, len(indices), shape[-1]), format, spreads[indices % shape[-2], None])

        return Tensor(f"{name}.weight", format, shape, rows)

    def embeddings(self) -> Tensor:
        tables = [self.noise(self.size.vocabulary // run + 2, TOPIC // 2) for run, _ in TOPICS]
        first = self.slices // BLOCK

        def rows(tokens: NDArray[np.int64]) -> Bytes:
            # Topics of one length change at different tokens.
            topics = [tables[i][(tokens + i % 2) // run] for i, (run, _) in enumerate(TOPICS)]
            blocks = self.blocks(Format.Q4_K, len(tokens), self.size.hidden)
            blocks[:, first:, 16:] = np.hstack([*topics, self.codes[tokens]]).reshape(len(tokens), -1, BLOCK // 2)
            spreads = np.zeros(blocks.shape[:2])
            spreads[:, first:-1] = 1
            spreads[:, -1] = (tokens >= self.words.start) & (tokens < self.words.stop)
            return set_spread(blocks, Format.Q4_K, spreads)

        return Tensor("token_embd.weight", Format.Q4_K, (self.size.vocabulary, self.size.hidden), rows)

    def output(self) -> Tensor:
        """A word's row matches the code of the word before it. After any other token, the context picks a word."""

        def rows(tokens: NDArray[np.int64]) -> Bytes:
            blocks = self.blocks(Format.Q6_K, len(tokens), self.size.hidden)
            blocks[:, -1, :192] = q4_k_codes_as_q6_k(
                self.codes[np.where(tokens == self.words[0], self.words[-1], tokens - 1)]
            )
            is_word = (tokens >= self.words.start) & (tokens < self.words.stop)
            return set_spread(blocks, Format.Q6_K, np.outer(is_word, [0.02] * (self.size.hidden // BLOCK - 1) + [0.1]))

        return Tensor("output.weight", Format.Q6_K, (self.size.vocabulary, self.size.hidden), rows)

    def router(self, name: str, layer: int) -> Tensor:
        variances = np.zeros(self.size.hidden)
        variances[self.own(layer)] = MIXER_SHARE / SLICE
        variances[self.slices : -BLOCK] = np.repeat([share / TOPIC for _, share in TOPICS], TOPIC)
        variances[-BLOCK:] = CODE_SHARE / BLOCK

        def rows(experts: NDArray[np.int64]) -> NDArray[np.float32]:
            return np.asarray(self.rng.normal(0, np.sqrt(variances), (len(experts), self.size.hidden)), "<f4")

        return Tensor(f"{name}.weight", Format.F32, (self.size.experts, self.size.hidden), rows)

    def own(self, layer: int) -> slice:
        start = layer * SLICE % self.slices
        return slice(start, start + SLICE)

    def gains(self, layer: int) -> NDArray[np.float64]:
        """The size of what a layer's mixer adds to each value of the residual stream."""
        gains = np.full(self.size.hidden, DRIFT)
        gains[self.own(layer)] = 1
        return gains

    def wide(self, layer: int) -> Format:
        """Q4_K_M spends more bits on the first and last eighths of the layers, and on a third of the rest."""
        layers, eighth = self.size.layers, self.size.layers // 8
        return Format.Q4_K if eighth <= layer < layers - eighth and (layer - eighth) % 3 < 2 else Format.Q6_K

    def ends(self) -> list[Tensor]:
        """Without whole blocks of 256 they are plain noise, so that a reply may loop."""
        if self.size.hidden % BLOCK == 0:
            return [self.output(), self.embeddings()]
        shape = (self.size.vocabulary, self.size.hidden)
        output = self.matrix("output", *shape, format=Format.Q6_K)
        return [output, self.matrix("token_embd", *shape, gain=shape[1] ** 0.5)]

    def mixture(self, layer: int, inputs: tuple[str, ...] = ("gate", "up")) -> Iterator[Tensor]:
        block, size, wide = f"blk.{layer}", self.size, self.wide(layer)
        yield self.router(f"{block}.ffn_gate_inp", layer)
        for kind, count, neurons in (("exps", (size.experts,), size.neurons), ("shexp", (), size.shared)):
            for part in inputs:
                yield self.matrix(f"{block}.ffn_{part}_{kind}", *count, neurons, size.hidden)
            yield self.matrix(f"{block}.ffn_down_{kind}", *count, size.hidden, neurons, gain=2 * DRIFT, format=wide)


def norm(name: str, *shape: int) -> Tensor:
    return floats(f"{name}.weight", np.ones(shape))
