"""Quantized blocks made of random bytes, so that every bit of a format is exercised."""

import zlib
from typing import TypeAlias

import gguf
import numpy as np
import safetensors.numpy
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray

from . import ASSETS, Bytes, Floats, ggml

AnyFormat: TypeAlias = Format | ggml.Kind

SCALES: dict[AnyFormat, dict[int, float]] = {
    Format.Q8_0: {0: 1.0},
    Format.Q4_0: {0: 1.0},
    Format.Q5_0: {0: 1.0},
    Format.Q4_K: {0: 1.0, 2: 7.5},
    Format.Q6_K: {208: 1.0},
    Format.Q4_1: {0: 1.0, 2: -7.5},
    Format.Q5_1: {0: 1.0, 2: -15.5},
    Format.Q2_K: {80: 1.0, 82: 1.5},
    Format.Q3_K: {108: 1.0},
    Format.Q5_K: {0: 1.0, 2: 15.5},
    Format.IQ4_NL: {0: 1.0},
    Format.IQ4_XS: {0: 1.0},
    Format.MXFP4: {},
    Format.IQ1_S: {0: 1.0},
    Format.IQ1_M: {},
    Format.IQ2_XXS: {0: 1.0},
    Format.IQ2_XS: {0: 1.0},
    Format.IQ2_S: {0: 1.0},
    Format.IQ3_XXS: {0: 1.0},
    Format.IQ3_S: {0: 1.0},
    ggml.Kind.Q1_0: {0: 1.0},
    ggml.Kind.Q2_0: {0: 1.0},
    ggml.Kind.TQ1_0: {52: 1.0},
    ggml.Kind.TQ2_0: {64: 1.0},
    ggml.Kind.NVFP4: {},
}
"""Where a block keeps its whole half-precision scales, and the sizes at which its weights centre on zero."""

NOISE_BLOCKS = 2048
"""Enough to draw every point of the largest codebook some 30 times."""


def decode(data: Bytes, format: AnyFormat) -> Floats:
    if isinstance(format, ggml.Kind):
        return ggml.decode(data, format)
    return np.asarray(gguf.dequantize(data, format), np.float32)


def set_scales(blocks: Bytes, format: AnyFormat, scales: NDArray[np.float64]) -> None:
    """Give each block its row of `scales`, as nearly as the format can hold it."""
    for start, ratio in SCALES[format].items():
        blocks[:, start : start + 2] = (scales * ratio).astype("<f2").view(np.uint8)
    if format == Format.MXFP4:
        blocks[:, :1] = np.round(np.log2(np.abs(scales))) + 127
    if format == Format.IQ1_M:
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


def draw(format: AnyFormat, rows: int, cols: int, spread: float, rng: np.random.Generator) -> Bytes:
    """Rows of blocks whose weights have a standard deviation of about `spread`."""
    length, size = ggml.sizes(format)
    blocks = rng.integers(0, 256, (rows * cols // length, size), np.uint8)
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    set_scales(blocks, format, scales)
    set_scales(blocks, format, scales * (spread / float(decode(blocks, format).std())))
    return blocks.reshape(rows, -1)


def encode_like(values: Floats, format: Format, rng: np.random.Generator) -> Bytes:
    """`values` in `format`; or random blocks of the same spread, where the `gguf` package can only decode it."""
    try:
        return np.asarray(gguf.quantize(values, format)).view(np.uint8)
    except NotImplementedError:
        return draw(format, len(values), values.shape[1], float(values.std()), rng)


def noise_checksum(format: AnyFormat) -> int:
    """The CRC-32 of what bytes that a test can make again decode to, with one NaN standing for all."""
    factor = np.uint64(0x9E3779B97F4A7C15)
    mixed = np.arange(NOISE_BLOCKS * ggml.sizes(format)[1], dtype=np.uint64) * factor
    noise = ((mixed ^ mixed >> 31) * factor >> 56).astype(np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        values = decode(noise.reshape(NOISE_BLOCKS, -1), format)
    return zlib.crc32(np.where(np.isnan(values), np.uint32(0xFFFFFFFF), values.view(np.uint32)).astype("<u4").tobytes())


def make_blocks(seed: int) -> None:
    rng = np.random.default_rng(seed)
    tensors: dict[str, NDArray[np.generic]] = {}
    for format in SCALES:
        name, rows = format.name.lower(), draw(format, 19, 512, 0.25, rng)
        tensors[f"{name}.bytes"] = rows
        tensors[f"{name}.values"] = decode(rows[:1], format)
        tensors[f"{name}.checksum"] = np.array([noise_checksum(format)], np.uint32)
    safetensors.numpy.save_file(tensors, ASSETS / "blocks.safetensors")
