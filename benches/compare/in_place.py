"""Time a GGUF file in place beside its pack, taking turns, and check that their tokens are the same.

  in_place.py granite1b-Q4_K_M --memory 420
  in_place.py smol1.7b-Q4_K_M --prefill 512 --rounds 3

It takes the flags of compare.py. Prints one line per run, then one JSON line with the medians.
"""

import json
import os
import shlex
import statistics
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from compare import execute, parser, prompts, result_of


def run(args: Namespace, model: Path, prompt: str) -> Any:
    command = [
        args.ganglion,
        "run",
        model,
        "--raw",
        "-p",
        prompt,
        "--temp",
        0,
        "--ignore-eos",
        "--json",
        "--draft",
        "none",
    ]
    command += ["--preload", "-n", args.n or 96, "--threads", args.threads, *shlex.split(args.flags)]
    return result_of(command + (["--memory", f"{args.memory}MiB"] if args.memory else []), args.memory, model)


def measure(args: Namespace, scratch: Path) -> dict[str, float]:
    # An empty cache has no pack that would run in the file's place.
    os.environ["GANGLION_CACHE"] = str(scratch / "cache")
    gguf, pack = args.dir / f"{args.model}.gguf", args.dir / f"{args.model}.pack"
    if not pack.exists():
        pack = scratch / "model.pack"
        execute([args.ganglion, "pack", gguf, "-o", pack])
    runs = []
    for name, prompt in list(prompts(args).items()) * args.rounds:
        packed, in_place = run(args, pack, prompt), run(args, gguf, prompt)
        if packed["tokens"] != in_place["tokens"]:
            sys.exit(f"the tokens differ for {name}")
        figures: dict[str, float] = {}
        for phase in ("prefill", "decode"):
            theirs, ours = packed[f"{phase}_tok_s"], in_place[f"{phase}_tok_s"]
            figures |= {f"{phase}_pack": theirs, f"{phase}_in_place": ours, f"{phase}_ratio": ours / theirs}
        figures["read_ratio"] = in_place["decode_flash_bytes"] / max(packed["decode_flash_bytes"], 1)
        print(name, *(f"{key} {value:.2f}" for key, value in figures.items()), flush=True)
        runs.append(figures)
    written = sum(path.stat().st_size for path in (scratch / "cache").rglob("*") if path.is_file())
    return {key: round(statistics.median(each[key] for each in runs), 2) for key in runs[0]} | {"written": written}


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        print(json.dumps(measure(arguments, Path(folder))))
