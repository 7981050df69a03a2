"""Check `--dense onnx` on real models: its perplexity, its budget, and that it works beside the CPU.

usage: accelerator.py GANGLION SHARED    ORT_DYLIB_PATH must name ONNX Runtime's library

The share of the work is fixed, since an accelerator that is slower than the CPU would win none.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"accelerator: {message}")


def call(*command: str) -> dict[str, Any]:
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
    require(done.returncode == 0 and "the CPU takes" not in done.stderr, f"{command}: {done.stderr[-600:]}")
    return dict(json.loads(done.stdout))


def onnx(share: float) -> list[str]:
    return ["--dense", "onnx", "--dense-share", str(share)]


def check_perplexity(ganglion: str, shared: Path, model: str, mib: int) -> None:
    text = str(shared / "data/wiki.test.raw")
    command = [ganglion, "perplexity", model, "--text", text, "--chunks", "4", "--memory", f"{mib}MiB"]
    exact, found = call(*command)["perplexity"], call(*command, *onnx(1))
    perplexity, share = found["perplexity"], found["accelerated_share"]
    print(f"{model}: perplexity {perplexity:.4f} against {exact:.4f}, {share:.0%} accelerated", flush=True)
    require(share > 0.9, "the accelerator did too little for this to say anything")
    require(abs(perplexity / exact - 1) < 0.01, "the perplexities differ by over 1%")


def check_budget(ganglion: str, shared: Path, model: str, mib: int, *flags: str) -> None:
    command = [ganglion, "run", model, "--memory", f"{mib}MiB", "-p", PROMPT, "--ignore-eos"]
    result = call(str(shared / "bench/capped"), str(mib), "--", *command, *flags)
    peak = result["peak_rss_bytes"] / 2**20
    print(f"{model}: {peak:.1f} of {mib} MiB at the peak", flush=True)
    require(peak <= mib, "the peak is over the budget")
    require(result["decode_flash_bytes"] > 2**20, "the cache was not full, so the budget was not tried")


def check_trace(trace: Path) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event.get("cat") == "queue"]
    jobs = [span for span in spans if lanes[span["tid"]] == "queue: npu"]
    require({job["name"] for job in jobs} == {"resident", "streamed"}, "the accelerator's lane lacks a kind of job")
    cpu = [(span["ts"], span["ts"] + span["dur"]) for span in spans if lanes[span["tid"]] != "queue: npu"]
    both = sum(any(start < job["ts"] + job["dur"] and job["ts"] < end for start, end in cpu) for job in jobs)
    print(f"a queue of the CPU's was at work during {both} of the accelerator's {len(jobs)} jobs")
    require(both > 0, "the queues were never at work together")


if __name__ == "__main__":
    binary, data = sys.argv[1], Path(sys.argv[2])
    check_perplexity(binary, data, SMOL, 512)
    with tempfile.TemporaryDirectory() as folder:
        check_budget(binary, data, GRANITE, 384, "-n", "16", *onnx(0.3), "--trace", f"{folder}/trace.json")
        check_trace(Path(folder) / "trace.json")
