"""Copy a GGUF file with random weights of one type in its layers' matrices, to time that type's kernels.

noise_weights.py smol1.7b-Q4_0.gguf IQ3_XXS smol1.7b-IQ3_XXS.gguf
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray


def plausible_blocks(format: Format, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Blocks of random bytes, without those whose scales happen to be huge, tiny or not a number."""
    blocks = rng.integers(0, 256, (1 << 16, gguf.GGML_QUANT_SIZES[format][1]), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, format)).max(axis=1)
    return np.asarray(blocks[(largest > 0.005) & (largest < 0.1)])


def write(source: Path, format: Format, target: Path) -> None:
    rng, model = np.random.default_rng(0), gguf.GGUFReader(source)
    pool, block_weights = plausible_blocks(format, rng), gguf.GGML_QUANT_SIZES[format][0]
    file = gguf.GGUFWriter(target, model.fields[gguf.Keys.General.ARCHITECTURE].contents())
    for field in model.fields.values():
        if field.name not in file.kv_data[0] and not field.name.startswith("GGUF."):
            file.add_key_value(field.name, field.contents(), *field.types)
    for tensor in model.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if tensor.name.startswith("blk.") and data.ndim > 1:
            chosen = rng.integers(0, len(pool), tensor.n_elements // block_weights)
            data, kind = pool[chosen].reshape(*data.shape[:-1], -1), format
        file.add_tensor(tensor.name, data, raw_dtype=kind)
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("type", choices=[format.name for format in Format], metavar="TYPE")
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    write(args.source, Format[args.type], args.target)
