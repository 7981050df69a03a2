"""The block formats whose reference is llama.cpp's own decoder. The `gguf` package lacks some of them."""

import ctypes
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import cast

import gguf
import llama_cpp
import numpy as np

from . import Bytes, Floats


class Kind(IntEnum):
    """A format, by its number in GGUF."""

    TQ1_0 = 34
    TQ2_0 = 35
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42


@cache
def library() -> ctypes.CDLL:
    (path,) = (Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.so")
    return ctypes.CDLL(str(path))


def sizes(kind: int) -> tuple[int, int]:
    """The number of weights in a block, and of bytes."""
    return library().ggml_blck_size(kind), library().ggml_type_size(kind)


def register() -> None:
    """Let the `gguf` package write them all."""
    for kind in Kind:
        gguf.GGML_QUANT_SIZES[cast(gguf.GGMLQuantizationType, kind)] = sizes(kind)


def encode(values: Floats, kind: Kind) -> Bytes:
    (length, size), values = sizes(kind), np.ascontiguousarray(values, np.float32)
    rows = np.empty((len(values), values.shape[1] // length * size), np.uint8)
    source, target = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(rows.ctypes.data)
    library().ggml_quantize_chunk(kind, source, target, *map(ctypes.c_int64, (0, *values.shape)), None)
    return rows


def decode(rows: Bytes, kind: Kind) -> Floats:
    length, size = sizes(kind)
    rows, values = np.ascontiguousarray(rows), np.empty((len(rows), rows.shape[1] // size * length), np.float32)
    dequantize = library()[f"dequantize_row_{kind.name.lower()}"]
    dequantize(ctypes.c_void_p(rows.ctypes.data), ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(values.size))
    return values
