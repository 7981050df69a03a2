"""One run of the benchmarks: its programs, its models and what it has measured so far."""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from compare import HERE, ROOT, Figures, execute, result_of

MODELS = Path.home() / ".cache/ganglion-bench"
PROGRAMS = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
GANGLION = PROGRAMS / "ganglion"


def recipe(model: str, folder: Path) -> list[Any]:
    """The command that writes a synthetic model."""
    shape, *variants, weight_type = model.split("-") if "-" in model else [model, ""]
    if shape.startswith("sparse"):
        return [
            PROGRAMS / "synthesize",
            shape,
            folder,
            "--no-check",
            *(["--layers", 8] if shape == "sparse47b" else []),
        ]
    if shape == "smol1.7b":
        source = MODELS / "smol1.7b-Q4_0.gguf"
        return [sys.executable, HERE / "noise_weights.py", source, weight_type, folder / f"{model}.gguf"]
    command: list[Any] = [sys.executable, "-B", HERE / "synthetic_moe.py", folder]
    if variants[-1:] != ["mixers"]:
        return command
    *name, layers, _ = [shape, *variants]
    return [*command, "--shape", "-".join(name), "--layers", layers.removesuffix("layers"), "--mixers"]


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.scratch = args, Path(tempfile.mkdtemp(dir=MODELS))
        self.pictures: dict[str, str] = {}
        build = hashlib.sha256(GANGLION.read_bytes()).hexdigest()[:16]
        self.log = MODELS / f"measured-{build}.json"
        self.measured: dict[str, Any] = json.loads(self.log.read_text()) if args.resume and self.log.exists() else {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch)

    def once(self, key: str, measure: Callable[[], Any]) -> Any:
        """Each thing is measured once, however many tables show it."""
        if key not in self.measured:
            print(key, file=sys.stderr)
            self.measured[key] = measure()
            self.log.write_text(json.dumps(self.measured, indent=1))
        return self.measured[key]

    def gguf(self, model: str) -> Path:
        """One of `setup`'s files, or else a synthetic one, which takes the place of the last."""
        if (kept := MODELS / f"{model}.gguf").exists():
            return kept
        file = self.scratch / "synthetic" / kept.name
        if not file.exists():
            shutil.rmtree(file.parent, ignore_errors=True)
            file.parent.mkdir()
            (file.parent / "venv").symlink_to(MODELS / "venv")
            execute(recipe(model, file.parent))
            os.sync()
        return file

    def pack(self, model: str) -> Path:
        gguf = self.gguf(model)
        if not (pack := gguf.with_suffix(".pack")).exists():
            execute([GANGLION, "pack", gguf, "-o", pack])
        return pack

    def script(self, name: str, model: str, *flags: Any) -> Figures:
        """The medians from compare.py or in_place.py."""
        command = [sys.executable, "-B", HERE / name, model, "--dir", self.gguf(model).parent, "--ganglion", GANGLION]
        output = execute([*command, "--text", self.args.wikitext, *flags])
        print(output, end="", file=sys.stderr)
        return dict(json.loads(output.splitlines()[-1]))

    def peers(self, from_flash: bool) -> dict[str, str]:
        return dict(peer.split("=", 1) for peer in (self.args.flash_peer if from_flash else self.args.peer))

    def compare(self, model: str, flags: str, prompts: str = "") -> Figures:
        """`prompts` names those of prompts/ to use, if not all."""
        more = [f"--llama-bench={name}={command}" for name, command in self.peers("--memory" in flags).items()]
        more += [f"--prompt={HERE / 'prompts' / name}.txt" for name in prompts.split()]
        key = f"compare.py {model} {flags} {prompts}"
        return dict(self.once(key, lambda: self.script("compare.py", model, *shlex.split(flags), *more)))

    def ganglion(self, verb: str, model: str, memory: int | None, *flags: Any) -> Any:
        """A command's JSON. With `memory`, it starts cold under a kernel limit of that many MiB."""

        def measure() -> Any:
            pack, budget = self.pack(model), ["--memory", f"{memory}MiB"] if memory else []
            return result_of([GANGLION, verb, pack, "--json", *budget, *flags], memory, pack)

        return self.once(f"ganglion {verb} {model} {memory} {flags}", measure)

    def example(self, name: str, *arguments: Any) -> str:
        command = [PROGRAMS / "examples" / name, *arguments]
        return str(self.once(f"example {name}", lambda: execute(command, self.scratch).rstrip()))
