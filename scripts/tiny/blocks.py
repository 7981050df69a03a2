"""Quantized blocks made of random bytes, so that every bit of a format is exercised."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format

from . import Bytes, Floats

SCALES = {
    Format.Q8_0: {0: 1.0},
    Format.Q4_0: {0: 1.0},
    Format.Q5_0: {0: 1.0},
    Format.Q4_K: {0: 1.0, 2: 7.5},
    Format.Q6_K: {208: 1.0},
}
"""Where a block keeps its half-precision scales, and the sizes at which its weights centre on zero."""


def decode(data: Bytes, format: Format) -> Floats:
    return np.asarray(gguf.dequantize(data, format), np.float32)


def draw(format: Format, rows: int, cols: int, spread: float, rng: np.random.Generator) -> Bytes:
    """Rows of blocks whose weights have a standard deviation of about `spread`."""
    length, size = gguf.GGML_QUANT_SIZES[format]
    blocks = rng.integers(0, 256, (rows * cols // length, size), np.uint8)
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))

    def set_scales(gain: float) -> None:
        for start, ratio in SCALES[format].items():
            blocks[:, start : start + 2] = (scales * ratio * gain).astype("<f2").view(np.uint8)

    set_scales(1)
    set_scales(spread / float(decode(blocks, format).std()))
    return blocks.reshape(rows, -1)


def encode_like(values: Floats, format: Format, rng: np.random.Generator) -> Bytes:
    """`values` in `format`; or random blocks of the same spread, where the `gguf` package can only decode it."""
    if format in (Format.Q4_K, Format.Q6_K):
        return draw(format, len(values), values.shape[1], float(values.std()), rng)
    return np.asarray(gguf.quantize(values, format)).view(np.uint8)
