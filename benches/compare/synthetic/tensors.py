"""Tensors that are made a few rows at a time, as blocks of random codes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import ArrayLike, NDArray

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
    return Tensor(name, Format.F32, array.shape, lambda rows: array.reshape(-1, array.shape[-1])[rows])


def set_spread(blocks: Bytes, format: Format, spread: ArrayLike) -> Bytes:
    """Scale blocks of random codes so that their weights centre on 0, with this standard deviation."""
    deviation = np.asarray(spread)
    if format == Format.Q4_K:
        # A step, the step that is subtracted, and 1 for each of the eight scales and minima.
        blocks[..., :4] = (deviation[..., None] * [1, 7.5] / np.arange(16).std()).astype("<f2").view(np.uint8)
        blocks[..., 4:16] = np.array([1] * 8 + [0x11] * 4, np.uint8)
    elif format in (Format.Q5_0, Format.Q8_0):
        levels = 32 if format == Format.Q5_0 else 256
        blocks[..., :2] = (deviation[..., None] / np.arange(levels).std()).astype("<f2").view(np.uint8)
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
