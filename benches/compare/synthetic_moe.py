"""Write a seeded GGUF file with the shape of a large mixture and the types of a Q4_K_M file: gigabytes of nonsense.

docs/synthetic-models.md explains how it is built, and where it may flatter an engine.
"""

import argparse
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGUFValueType as Type
from synthetic.shapes import SHAPES, Shape
from synthetic.tensors import Tensor
from synthetic.tokenizer import add_tokenizer


def write_header(path: Path, name: str, shape: Shape, tensors: list[Tensor]) -> gguf.GGUFWriter:
    file = gguf.GGUFWriter(path, shape.architecture)
    file.add_name(name)
    file.add_description(f"Synthetic: seeded random weights in the shape of {shape.__doc__}, for timing only")
    file.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in shape.metadata().items():
        if isinstance(value, np.ndarray):
            file.add_key_value(f"{shape.architecture}.{key}", value.tolist(), Type.ARRAY, Type.UINT64)
        else:
            kind = Type.UINT32 if type(value) is int else Type.get_type(value)
            file.add_key_value(f"{shape.architecture}.{key}", value, kind)
    add_tokenizer(file, shape.size.vocabulary)
    for tensor in tensors:
        file.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.format)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    file.close()
    return file


def write(path: Path, name: str, shape: Shape, tensors: list[Tensor], hollow: bool) -> None:
    file = write_header(path, name, shape, tensors)
    # The writer would take a tensor only whole.
    with path.open("r+b") as data:
        for tensor in tensors:
            start = data.seek(file.ggml_pad(data.seek(0, 2), file.data_alignment))
            if hollow:
                data.truncate(start + tensor.size)
            else:
                assert sum(data.write(chunk.data) for chunk in tensor.chunks()) == tensor.size, tensor.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, help="where SHAPE-Q4_K_M.gguf goes")
    parser.add_argument("--shape", choices=SHAPES, default="synthetic35b")
    parser.add_argument("--layers", type=int, metavar="N", help="the first N")
    parser.add_argument("--mixers", action="store_true", help="with few experts and tokens, so that mixers are timed")
    parser.add_argument("--hollow", action="store_true", help="all weights zero, in a file that takes no disk")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shape = SHAPES[args.shape](args.layers, args.seed, args.mixers)
    if not 2 <= shape.layers <= shape.size.layers:
        parser.error(f"--layers must be from 2 to {shape.size.layers}")
    variants = {f"{args.layers}layers": shape.layers < shape.size.layers, "mixers": args.mixers, "hollow": args.hollow}
    name = "-".join([shape.name, *(variant for variant, is_on in variants.items() if is_on)])
    target, partial = (args.dir / f"{name}-Q4_K_M.{end}" for end in ("gguf", "partial"))
    tensors = shape.tensors()
    args.dir.mkdir(parents=True, exist_ok=True)
    size, free = sum(tensor.size for tensor in tensors), shutil.disk_usage(args.dir).free
    if size > free and not args.hollow:
        sys.exit(f"{target} needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: make room, or pass --layers")
    try:
        write(partial, name, shape, tensors, args.hollow)
        print(partial.replace(target))
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
