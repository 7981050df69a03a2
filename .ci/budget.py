"""Check promise 1 on real and sparse models: each run finishes under a kernel limit of its own --memory.

usage: budget.py GANGLION SYNTHESIZE SHARED SCRATCH_PARENT
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = ["-p", "Why is the sky blue?", "--temp", "0"]
# A long prompt, and a reply to the end of the context.
FILLING = ["-p", "Tell me about tides. " * 40, "--ignore-eos", "--ctx", "512"]
ASSETS = Path(__file__).resolve().parent.parent / "assets"
TINY_SPARSE = ["turbosparse", "turbosparse-mixtral", "bamboo", "prosparse", "relu.powerinfer.gguf"]
# The most, in MiB, that these may need with these contexts.
LARGE_SHAPES = {
    "llama3.3-70b": (4096, 1600),
    "qwen3.5-397b-a17b": (4096, 700),
    "qwen3-235b-a22b": (4096, 1050),
    "gemma4-31b": (32768, 4000),
    "gemma4-26b-a4b": (32768, 1200),
    "gpt-oss-120b": (32768, 1400),
}

# Runs a command and, once that writes, takes 700 MiB a little at a time: 10 for each few bytes of the reply.
NEIGHBOUR = """
import subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as engine:
    taken = []
    while text := engine.stdout.read(8):
        sys.stdout.buffer.write(text)
        if len(taken) < 70:
            taken.append(b"x" * (10 << 20))
sys.exit(engine.returncode or len(taken) < 70)
"""


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"budget: {message}")


@dataclass
class Machine:
    """A machine that starts with no model on it."""

    ganglion: str
    capped: str
    home: Path

    def call(self, *command: str) -> subprocess.CompletedProcess[str]:
        folders = {"GANGLION_CACHE": str(self.home / "packs"), "HF_HOME": str(self.home / "hub")}
        return subprocess.run(
            command, env=os.environ | folders, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )

    def run(self, model: str, mib: int, *flags: str) -> str:
        """The reply, from a run that must keep within `mib`."""
        command = [self.ganglion, "run", model, "--memory", f"{mib}MiB", "--json", *flags]
        done = self.call(self.capped, str(mib), "--", *command)
        require(done.returncode == 0, f"{model} in {mib} MiB: {done.stderr[-600:]}")
        result = json.loads(done.stdout)
        peak, tokens = result["peak_rss_bytes"] / 2**20, len(result["prompt_tokens"]) + len(result["tokens"])
        print(f"{model}: {peak:.1f} of {mib} MiB at the peak, for {tokens} tokens", flush=True)
        require(peak <= mib, "the peak is over the budget")
        return str(result["text"])

    def plan(self, model: str, mib: int) -> str:
        """The path of a plan, whose making must keep within `mib`."""
        path = str(self.home / "plan.ron")
        done = self.call(self.capped, str(mib), "--", self.ganglion, "plan", model, "--memory", f"{mib}MiB", "-o", path)
        require(done.returncode == 0, f"planning {model} in {mib} MiB: {done.stderr[-600:]}")
        return path

    def profiles(self) -> list[str]:
        return [path.read_text() for path in self.home.glob("packs/profiles/device-*.ron")]

    def least(self, model: str) -> int:
        """The budget that a refusal names, in MiB."""
        before = set(self.home.rglob("*"))
        done = self.call(self.ganglion, "run", model, "--memory", "1MiB", *QUESTION)
        named = re.findall(r"at least (\d+)MiB", done.stderr)
        require(done.returncode != 0 and len(named) == 1, f"1 MiB was not refused with the least: {done.stderr}")
        require(set(self.home.rglob("*")) == before, "a refusal left files behind")
        return int(named[0])


def check(machine: Machine) -> None:
    machine.run(SMOL, machine.least(SMOL), *FILLING)

    least = machine.least(GRANITE)
    first = machine.run(GRANITE, 384, *QUESTION)
    require("scatter" in first.lower(), f"a poor answer: {first}")
    profiles = machine.profiles()
    require(len(profiles) == 1, "the first run left no profile of the machine")
    require(machine.run(GRANITE, 384, *QUESTION) == first, "the second run's answer differs")
    require(machine.profiles() == profiles, "the second run measured the machine again")
    plan = machine.plan(GRANITE, 384)
    require(machine.run(GRANITE, 384, *QUESTION, "--plan", plan) == first, "a plan changed the answer")
    require(machine.least(GRANITE) == least, "converting changed the minimum budget")
    machine.run(GRANITE, least, *FILLING)
    require(machine.run(GRANITE, least, *QUESTION) == first, "streaming the fixed weights changed the answer")

    plain = machine.run(SMOL_LARGE, 768, *QUESTION, "-n", "48")
    require(machine.run(SMOL_LARGE, 768, *QUESTION, "-n", "48", "--draft", SMOL) == plain, "drafting changed the text")
    start = machine.run(SMOL_LARGE, machine.least(SMOL_LARGE), *QUESTION, "-n", "12")
    require(plain.startswith(start), "the minimum budget changed the text")

    # Less address space than the model has bytes.
    command = [machine.ganglion, "run", SMOL_LARGE, "--memory", "400MiB", "--json", *QUESTION, "-n", "12"]
    confined = machine.call("prlimit", f"--as={900 << 20}", *command)
    require(confined.returncode == 0, f"in 900 MiB of address space: {confined.stderr[-600:]}")
    require(json.loads(confined.stdout)["text"] == start, "a limit on address space changed the text")


def check_large_shapes(machine: Machine, shared: Path) -> None:
    """Files with the shapes of large models, and no weights."""
    for name, (context, most) in LARGE_SHAPES.items():
        path = str(machine.home / f"{name}.gguf")
        made = machine.call(str(shared / "bench/hollow"), str(shared / f"data/shapes/{name}.json"), path)
        require(made.returncode == 0, f"hollow failed: {made.stderr[-600:]}")
        shown = machine.call(machine.ganglion, "inspect", path, "--ctx", str(context), "--threads", "2", "--json")
        least = json.loads(shown.stdout)["least_memory_bytes"] / 2**20
        print(f"{name}: at least {least:.0f} MiB", flush=True)
        require(least <= most, f"that is over {most} MiB")

    packs = set(machine.home.rglob("*.pack"))
    machine.run(str(machine.home / "qwen3.5-397b-a17b.gguf"), 2048, "--raw", "-p", "Hello", "-n", "1")
    # In place at the minimum budget, until the context is full and the windows have moved on.
    gemma = str(ASSETS / "families/gemma4.gguf")
    machine.run(gemma, machine.least(gemma), "--raw", "-p", "Hello", "--ignore-eos")
    require(set(machine.home.rglob("*.pack")) == packs, "a GGUF file was converted")


def check_pressure(machine: Machine) -> None:
    """A cgroup that has less than the budget, from the start or because another process takes its memory."""
    command = [machine.ganglion, "run", GRANITE, *QUESTION, "-n", "200", "--ignore-eos"]
    over = machine.call(machine.capped, "384", "--", *command, "--memory", "4GiB")
    require(over.returncode == 0 and "lowered to 384MiB" in over.stderr, f"over the limit: {over.stderr[-600:]}")

    shared = machine.call(machine.capped, "1200", "--", sys.executable, "-c", NEIGHBOUR, *command)
    require(shared.returncode == 0, f"beside a process that grows: {shared.stderr[-600:]}")
    require(shared.stdout == over.stdout, "memory pressure changed the text")
    print(f"{GRANITE}: the same text with a budget over the limit, and beside a process of 700 MiB", flush=True)


def check_sparse(machine: Machine, synthesize: str) -> None:
    # Each first run converts the model and profiles it.
    for model in (str(ASSETS / f"tiny-{name}") for name in TINY_SPARSE):
        machine.run(model, machine.least(model), *QUESTION, "--ignore-eos")

    made = machine.call(synthesize, "sparse7b", str(machine.home), "--layers", "2", "--no-gguf", "--no-check")
    require(made.returncode == 0, f"synthesize failed: {made.stderr[-600:]}")
    pack = str(machine.home / "sparse7b.pack")
    least = machine.least(pack)
    # With no cache to speak of, and with half of the neurons.
    texts = {machine.run(pack, mib, *FILLING, "--temp", "0", "-n", "64") for mib in (least, least + 95)}
    require(len(texts) == 1, "the budget changed a sparse model's text")


if __name__ == "__main__":
    binary, synthesizer, data, parent = sys.argv[1:]
    limiter = f"{data}/bench/capped"
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        bare = Machine(binary, limiter, Path(folder))
        check(bare)
        check_pressure(bare)
        check_sparse(bare, synthesizer)
        check_large_shapes(bare, Path(data))
