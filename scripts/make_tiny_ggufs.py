"""Convert the checkpoints in assets/families with llama.cpp's converter, and record llama.cpp's logits."""

import argparse
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import llama_cpp
import numpy as np
import safetensors.numpy
import torch
from tiny import Floats, vocabulary
from tiny.command import chosen
from tiny.families import FAMILIES
from tiny.families.family import Family
from tiny.families.gemma4 import ASSISTANT
from tiny.families.reference import Reference, error
from tiny.reference import KEPT, ORDINARY_TOKENS

LONG_TOKENS = 4608
"""Past the window that llama.cpp gives SmallThinker."""


def convert(family: Family, target: Path) -> None:
    # The converter comes from the checkout, and needs the `gguf` package that lies beside it.
    import conversion
    import gguf

    with TemporaryDirectory() as scratch, torch.inference_mode(), ExitStack() as stack:
        folder = Path(shutil.copytree(family.folder, Path(scratch, f"tiny-{family.name}")))
        (folder / "expected.safetensors").unlink(missing_ok=True)
        vocabulary.save(folder)
        converter = conversion.get_model_class(family.published_config({})["architectures"][0])
        # The converter expects these configs as they are published, and `transformers` would rewrite them.
        if family.config["model_type"] in ("nemotron_h", "qwen4_exp_text"):
            stack.enter_context(
                patch.object(conversion.ModelBase, "load_hparams", lambda *_, **__: family.published_config({}))
            )
        changes = {
            # Each family expects a tokenizer of its own kind, and knows pre-tokenizers by a hash of their output.
            "set_vocab": converter._set_vocab_gpt2,
            "get_vocab_base_pre": lambda *_: "gpt-2",
            "no_mtp": not family.has_head,
        }
        # Ministral's converter hands the work to another.
        with patch.multiple(getattr(converter, "Ministral3Model", converter), **changes):
            converter(folder, gguf.LlamaFileType.MOSTLY_F16, target, eager=True).write()


def logits_of(file: Path, tokens: list[int]) -> Floats:
    cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = llama_cpp.Llama(str(file), n_ctx=LONG_TOKENS, logits_all=True, verbose=False, **threads, **cache)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)], np.float32)


def record(family: Family, file: Path) -> None:
    if family.shaped_like:
        tokens = np.random.default_rng(family.seed).choice(ORDINARY_TOKENS, LONG_TOKENS).astype(np.int32)
    else:
        tokens = safetensors.numpy.load_file(family.folder / "expected.safetensors")["tokens"]
    logits = logits_of(file, tokens.tolist())
    if not family.shaped_like:
        apart = error(logits, Reference(family, family.llama_cpp_reading).run(tokens.tolist())[0])
        print(f"{family.name}: llama.cpp is {apart:.1e} from transformers", family.llama_cpp_reading or "")
        assert apart < family.llama_cpp_tolerance
    safetensors.numpy.save_file(
        {"tokens": tokens, "logits": logits[-KEPT:]}, file.with_suffix(".llama-cpp.safetensors")
    )


def main() -> None:
    families = {name: family for name, family in FAMILIES.items() if family.has_gguf} | {ASSISTANT.name: ASSISTANT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="llama.cpp's source, of the version that llama_cpp was built from")
    args = chosen(parser, families)
    if not (args.checkout / "conversion").is_dir():
        parser.error(f"{args.checkout} has no conversion/ folder: name a checkout of llama.cpp")
    sys.path[:0] = [str(args.checkout), str(args.checkout / "gguf-py")]
    for name in args.names:
        file = families[name].folder.with_suffix(".gguf")
        convert(families[name], file)
        if name != ASSISTANT.name:
            record(families[name], file)


if __name__ == "__main__":
    main()
