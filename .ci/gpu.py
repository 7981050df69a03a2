"""Check `--dense gpu` on a real model: its perplexity, its budget, and that it works beside flash and the CPU.

usage: gpu.py GANGLION SHARED    GANGLION must have the cargo feature `gpu`. A software device will do.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from accelerator import GRANITE, call, check_budget, require

BUDGET_MIB = 640


def check_perplexity(ganglion: str, shared: Path) -> None:
    text = str(shared / "data/wiki.test.raw")
    # Rounding flips some routes, which moves the perplexity of a single chunk by about 1% either way.
    command = [ganglion, "perplexity", GRANITE, "--text", text, "--chunks", "4", "--memory", "3GiB"]
    exact, found = call(*command)["perplexity"], call(*command, "--dense", "gpu")
    perplexity, share, divergence = found["perplexity"], found["accelerated_share"], found["kl_divergence"]
    print(f"perplexity {perplexity:.4f} against {exact:.4f}, KL {divergence:.4f}, {share:.0%} on the GPU", flush=True)
    require(share > 0.9, "the GPU did too little for this to say anything")
    require(abs(perplexity / exact - 1) < 0.01 and divergence < 0.01, "the GPU strays too far from the CPU")


def check_trace(trace: Path) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}

    def spans(*prefixes: str) -> list[tuple[float, float]]:
        own = (event for event in events if "dur" in event and lanes.get(event["tid"], "").startswith(prefixes))
        return [(event["ts"], event["ts"] + event["dur"]) for event in own]

    together = spans("queue: upload")
    for others in [spans("queue: gpu"), spans("queue: dense", "queue: sparse"), spans("flash")]:
        both = ((max(a, c), min(b, d)) for a, b in together for c, d in others)
        together = sorted({(start, end) for start, end in both if start < end})
    print(f"flash, an upload, the GPU and a queue of the CPU's were at work together {len(together)} times")
    require(bool(together), "they never were")


if __name__ == "__main__":
    os.environ["GANGLION_GPU_FORCE"] = "1"
    binary, data = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-n", "8", "--dense", "gpu", "--dense-share", "0.5", "--trace", f"{folder}/trace.json"]
        check_budget(binary, data, GRANITE, BUDGET_MIB, *flags)
        check_trace(Path(folder) / "trace.json")
    check_perplexity(binary, data)
