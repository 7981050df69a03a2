"""Run PowerInfer-2's evaluation on a model with a predictor, and print its tables as Markdown.

  evaluate.py sparse7b.pack
  evaluate.py turbosparse.pack --device plans/oneplus-12.ron --parts decode ablation

Each figure is a process of its own, started cold under a kernel memory limit (see `capped`).
"""

import argparse
import json
import math
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compare import HERE, ROOT, execute, result_of

SYSTEMS = {"default": "Ganglion", "llm-in-a-flash": "LLM in a Flash", "mmap": "mmap"}
# Each step adds one of the paper's techniques to the step before.
ABLATION = {
    "Three reads per neuron": "no-cache+unbundled+blocking+sparse-only",
    "+ bundles": "no-cache+blocking+sparse-only",
    "+ cache": "blocking+sparse-only",
    "+ pipeline": "sparse-only",
    "+ dense queue": "default",
}
# Without a cache a token takes seconds, and each takes as long as the last.
UNCACHED_TOKENS = 6
# With `mmap` from flash a token takes about a second.
MMAP_TOKENS = 8
WARM_UP = {"name": "warm-up", "prompt": "Describe a day in a fishing village, and then explain how tides work."}

Table = Iterator[list[str]]


class Evaluation:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        lines = args.workload.read_text(encoding="utf-8-sig").splitlines()
        self.cases = [json.loads(line) for line in lines if line.strip()]

    def budget(self, on_flash: float, context: int) -> int:
        """The MiB that leave this share of the feed-forward weights on flash, with the context full."""
        command = [self.args.ganglion, "inspect", self.args.pack, "--ctx", context, "--json"]
        info = json.loads(execute(command))
        size: float = info["pinned_memory_bytes"] + (1 - on_flash) * info["feed_forward_bytes"]
        whole: float = 1.05 * info["whole_model_memory_bytes"]  # with room for a prompt
        return math.ceil((size if on_flash else whole) / 2**20)

    def bench(self, policy: str, on_flash: float, context: int, *flags: object) -> Any:
        args, memory = self.args, self.budget(on_flash, context)
        command = [args.ganglion, "bench", args.pack, "--json", "--memory", f"{memory}MiB", "--ctx", context]
        command += ["--policy", policy, *flags, *shlex.split(args.flags)]
        return result_of(command + (["--device", args.device] if args.device else []), memory, args.pack)

    def converse(self, policy: str, on_flash: float, cases: list[Any], tokens: int) -> list[Any]:
        path = self.scratch / "workload.jsonl"
        path.write_text("\n".join(json.dumps(case) for case in cases))
        result = self.bench(policy, on_flash, 512, "--workload", path, "--repeat", 1, "-n", tokens)
        return list(result["conversations"])

    def settings(self) -> Iterator[tuple[float, str, list[str]]]:
        for on_flash in self.args.on_flash:
            # With nothing on flash, the baselines run the default's code.
            for system in self.args.systems if on_flash else self.args.systems[:1]:
                yield on_flash, system, [f"{on_flash:.0%}", SYSTEMS[system]]

    def decode(self) -> Table:
        """Decode, tokens/s"""
        yield ["On flash", "System", *(case["name"] for case in self.cases), "Mean", "Misses", "MiB per token"]
        for on_flash, system, label in self.settings():
            tokens = min(self.args.n, MMAP_TOKENS) if system == "mmap" and on_flash else self.args.n
            runs = self.converse(system, on_flash, [WARM_UP, *self.cases], tokens)[1:]
            yield [*label, *(f"{run['decode_tok_s']['mean']:.2f}" for run in runs), *summary(runs)]

    def prefill(self) -> Table:
        """Prefill, tokens/s"""
        yield ["On flash", "System", "128 tokens", "512 tokens"]
        for on_flash, system, label in self.settings():
            runs = (self.bench(system, on_flash, 544, "--prefill", length, "-n", 2) for length in (128, 512))
            yield [*label, *(f"{run['prefill_tok_s']:.1f}" for run in runs)]

    def latency(self) -> Table:
        """Latency over 1,024 tokens, ms"""
        yield ["On flash", "System", "Mean", "P50", "P90", "P99", "P99 ÷ mean", "Misses"]
        for on_flash, system, label in self.settings():
            run = self.bench(system, on_flash, 1088, "--prefill", 32, "-n", 1025)
            times = [1000 / run["decode_tok_s"], *(run[f"latency_p{rank}_ms"] for rank in (50, 90, 99))]
            ratio, misses = run["latency_p99_over_mean"], 1 - run["cache_hit_rate"]
            yield [*label, *(f"{time:.0f}" for time in times), f"{ratio:.2f}", f"{misses:.1%}"]

    def ablation(self) -> Table:
        """Ablation, with half on flash"""
        yield ["Step", "`--policy`", "Tokens/s", "Misses", "MiB per token"]
        for step, policy in ABLATION.items():
            if "no-cache" in policy:
                runs = self.converse(policy, 0.5, [{"name": "short", "prompt": "Hello"}], UNCACHED_TOKENS)
            else:
                runs = self.converse(policy, 0.5, [WARM_UP, *self.cases[:2]], self.args.n)[1:]
            yield [step, f"`{policy}`", *summary(runs)]


def summary(runs: list[Any]) -> list[str]:
    """The speed over all the runs' tokens together, their misses, and what they read."""

    def mean(of: Callable[[Any], float]) -> float:
        return sum(map(of, runs)) / len(runs)

    speed = 1 / mean(lambda run: 1 / run["decode_tok_s"]["mean"])
    misses = 1 - mean(lambda run: run["cache_hit_rate"]["mean"])
    return [f"{speed:.2f}", f"{misses:.1%}", f"{mean(lambda run: run['flash_mib_per_token']['mean']):.0f}"]


def arguments() -> argparse.Namespace:
    parts = ["decode", "prefill", "latency", "ablation"]
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("pack", type=Path, help="from `ganglion pack`")
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    flags.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    flags.add_argument("--on-flash", nargs="+", type=float, default=[0, 0.5, 0.75], metavar="SHARE")
    flags.add_argument("--device", type=Path, metavar="F.ron", help="simulate this device's flash")
    flags.add_argument("--workload", type=Path, default=HERE.parent / "workload.jsonl")
    flags.add_argument("-n", type=int, default=64, help="tokens in each reply")
    flags.add_argument("--flags", default="", help="more flags for `ganglion bench`, as --flags=--predictor")
    flags.add_argument("--ganglion", type=Path, default=ROOT / "target/release/ganglion")
    args = flags.parse_args()
    if not all(0 <= share <= 1 for share in args.on_flash):
        flags.error("--on-flash takes shares from 0 to 1, such as 0.5")
    for path in (args.pack, args.ganglion, args.workload):
        if not path.is_file():
            flags.error(f"{path} is missing")
    return args


def main(args: argparse.Namespace) -> None:
    print(f"{args.pack.name}, on {f'simulated flash ({args.device.name})' if args.device else 'this disk'}")
    with tempfile.TemporaryDirectory() as folder:
        evaluation = Evaluation(args, Path(folder))
        for part in (getattr(evaluation, name) for name in args.parts):
            print(f"\n### {part.__doc__}\n")
            for index, row in enumerate(part()):
                print("|", " | ".join(row), "|" + ("" if index else "\n|" + "---|" * len(row)), flush=True)


if __name__ == "__main__":
    main(arguments())
