"""The blocks of docs/performance.md."""

import datetime
import inspect
import json
import re
import statistics
import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from compare import HERE, ROOT, execute

from .plot import speed_against_memory
from .run import GANGLION, Run
from .tables import engines, number, ratio, speeds, table

GRANITE, SMOL, MOE = "granite1b-Q4_0", "smol1.7b-Q4_0", "synthetic35b-Q4_K_M"
NAMES = {GRANITE: "Granite Q4_0", SMOL: "SmolLM2-1.7B Q4_0"}
# A case is a model, the flags of compare.py, and the prompts.
FROM_FLASH = {
    "Granite Q4_0 in 384 MiB": (GRANITE, "--memory 384 -n 32", "code dialogue math"),
    "SmolLM2-1.7B Q4_0 in 768 MiB": (SMOL, "--memory 768 -n 16", "code dialogue math"),
    "Synthetic 35B in 4 GiB": (MOE, "--in-place --memory 4096 -n 24", "code dialogue"),
}
PREFILL_FROM_FLASH = {"Granite Q4_0 in 384 MiB": (GRANITE, "--memory 384 --prefill 512 --rounds 3")}
IN_MEMORY = {
    "SmolLM2-135M Q4_0": "smol135m-Q4_0",
    "Granite Q4_0": GRANITE,
    "Granite Q4_K_M": "granite1b-Q4_K_M",
    "SmolLM2-1.7B Q4_0": SMOL,
}
PHASES = {"decode": ("-n 48", "code dialogue math"), "prefill": ("--prefill 512 --rounds 3", "")}
MIXERS = {
    "Qwen3.8-Flash-Next, 12 layers: DeltaNet": "flash-next-12layers-mixers-Q4_K_M",
    "Nemotron 3 Nano, 26 layers: Mamba-2": "nemotron-nano-26layers-mixers-Q4_K_M",
    "GLM-4.7-Flash, 16 layers: latent attention": "glm-flash-16layers-mixers-Q4_K_M",
}
WEIGHT_TYPES = ["Q8_0", "Q5_K", "IQ4_XS", "MXFP4", "Q3_K", "IQ3_XXS", "Q2_K", "IQ2_XXS", "IQ1_M"]
SMOL_GIGA_MACS = 24 * 2048 * (4 * 2048 + 3 * 8192) / 1e9  # per token, in the layers' matrices
GREEDY = ("--temp", 0, "--ignore-eos")


def cpu(run: Run) -> str:
    def describe() -> str:
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        return f"{fields.get('model name', 'An unnamed CPU')}, family {fields.get('cpu family', 'unknown')}"

    return str(run.once("cpu", describe))


def giga_macs(run: Run) -> float | None:
    peak: float | None = json.loads(run.example("peak_macs"))
    return peak


def machine(run: Run) -> str:
    # On a shared host the limits vary too, so they are measured several times.
    benches = [run.ganglion("bench", SMOL, None, "--threads", 2, "--prefill", 32, "-n", n) for n in range(8, 14)]

    def spread(key: str) -> str:
        rates = [bench[key] for bench in benches]
        return f"{number(min(rates))} to {number(max(rates))} GB/s"

    date = run.once("date", lambda: str(datetime.date.today()))
    commit = run.once("commit", lambda: execute(["git", "rev-parse", "--short", "HEAD"], ROOT).strip())
    macs = giga_macs(run)
    rows = [
        ["Date and commit", f"{date}, {commit}"],
        ["CPU", f"{cpu(run)}, with the `{benches[0]['kernels']}` kernels on two threads"],
        ["Memory bandwidth", spread("dram_limit_gb_s")],
        ["Flash bandwidth, random reads of 1 MiB", spread("flash_limit_before_gb_s")],
        ["8-bit multiply-adds", f"{macs:,.0f} billion per second" if macs else "Not measured on this CPU"],
    ]
    return table(["This run", ""], rows)


def decode_from_flash(run: Run) -> str:
    rows = []
    for name, case in FROM_FLASH.items():
        got = run.compare(*case)
        reads = [f"{got['hit_rate']:.0%}", f"{got['mib_per_token']:.0f}", f"{got['read_gb_s']:.1f}"]
        rows.append([name, *speeds(run, got), *reads])
    return table(["Decode", *engines(run, True), "Hit rate", "MiB per token", "GB/s read"], rows)


def prefill_from_flash(run: Run) -> str:
    rows = ([name, *speeds(run, run.compare(*case))] for name, case in PREFILL_FROM_FLASH.items())
    return table(["Prefill", *engines(run, True)], rows)


def memory_sweep(run: Run) -> str:
    points = {mib: run.compare(GRANITE, f"--memory {mib} -n 24", "dialogue") for mib in (256, 384, 512, 704, 896)}
    run.pictures["speed-against-memory.svg"] = speed_against_memory(NAMES[GRANITE], points, engines(run, True)[:-2])
    return "![Granite's decode speed against the memory limit, for each engine](../assets/speed-against-memory.svg)"


def in_place(run: Run) -> str:
    cases = {
        "Granite Q4_K_M in 420 MiB": ("granite1b-Q4_K_M", "--memory 420"),
        "SmolLM2-1.7B Q4_0 in 768 MiB": (SMOL, "--memory 768 -n 24"),
        "Granite Q4_K_M in memory": ("granite1b-Q4_K_M", ""),
    }
    rows = []
    for name, (model, flags) in cases.items():
        got = run.once(f"in_place.py {model} {flags}", partial(run.script, "in_place.py", model, *flags.split()))
        rows.append([name, number(got["decode_pack"]), number(got["decode_in_place"]), f"{got['decode_ratio']:.2f}×"])
    return table(["Decode", "Pack", "In place", "Ratio"], rows)


def latency(run: Run) -> str:
    rows = []
    for model, memory in ((GRANITE, 384), (SMOL, 768)):
        got = run.ganglion("bench", model, memory, "--prefill", 32, "-n", 512)
        times = [number(got[f"latency_p{rank}_ms"]) for rank in (50, 90, 99)]
        rows.append([f"{NAMES[model]} in {memory} MiB", *times, f"{got['latency_p99_over_mean']:.2f}"])
    return table(["Milliseconds per token", "P50", "P90", "P99", "P99 ÷ mean"], rows)


def in_memory(run: Run) -> str:
    rows = [
        [name, phase.capitalize(), *speeds(run, run.compare(model, *flags))]
        for name, model in IN_MEMORY.items()
        for phase, flags in PHASES.items()
    ]
    rows.append([NAMES[SMOL], "Prefill, 4,000 tokens", *speeds(run, run.compare(SMOL, "--prefill 4096"))])
    return table(["Model", "Phase", *engines(run, False)], rows)


def mixers(run: Run) -> str:
    rows = [
        [name, phase, *speeds(run, run.compare(model, flags, "math"))]
        for name, model in MIXERS.items()
        for phase, flags in (("Decode", "-n 48"), ("Prefill", "--prefill 240"))
    ]
    return table(["Synthetic shape", "Phase", *engines(run, False)], rows)


def weight_types(run: Run) -> str:
    rows, peak = [], giga_macs(run)
    for name in WEIGHT_TYPES:
        model = f"smol1.7b-{name}"
        decode, prefill = run.compare(model, "-n 32", "math"), run.compare(model, "--prefill 512")
        size = run.once(f"size of {model}", partial(lambda model: run.gguf(model).stat().st_size, model))
        share = f"{prefill['ganglion'] * SMOL_GIGA_MACS / peak:.0%}" if peak else ""
        cells = [[", ".join(speeds(run, got)[:-1]), ratio(got)] for got in (decode, prefill)]
        rows.append([name, *cells[0], f"{decode['ganglion'] * size / 1e9:.0f}", *cells[1], share])
    names = ", ".join(engines(run, False)[:-1])
    return table(["Type", f"Decode: {names}", "Ratio", "GB/s", "Prefill, likewise", "Ratio", "Share of peak"], rows)


def speculative(run: Run) -> str:
    edit = f"Rename `width` to `columns` in this code, and print all of it:\n\n{inspect.getsource(textwrap.fill)}"
    prompts = {"Editing pasted code": edit, "An open question": (HERE / "prompts/dialogue.txt").read_text()}
    drafts = {
        "`--draft none`": "none",
        "Prompt lookup, the default": "lookup",
        "A draft model": run.pack("smol135m-Q4_0"),
    }
    rows = []
    for name, prompt in prompts.items():
        flags = ("-p", prompt, "-n", 64, *GREEDY, "--preload")
        # Greedy decoding ignores the seed, which only tells the rounds apart.
        rounds = [
            [run.ganglion("run", SMOL, 768, *flags, "--seed", seed, "--draft", draft) for draft in drafts.values()]
            for seed in range(3)
        ]
        medians = (statistics.median(it["decode_tok_s"] for it in column) for column in zip(*rounds, strict=True))
        rows.append([name, *map(number, medians)])
    return table([f"{NAMES[SMOL]} in 768 MiB", *drafts], rows)


def features(run: Run) -> str:
    return run.example("features", run.pack(GRANITE)).replace(str(run.pack(GRANITE)), "Case")


def in_an_app(run: Run) -> str:
    return f"```text\n{run.example('good_guest', run.pack(GRANITE))}\n```"


def scaling(run: Run) -> str:
    return run.example("scaling", run.pack(GRANITE))


def memory(run: Run) -> str:
    rows = []
    for model, usual in ((GRANITE, 384), (SMOL, 768)):
        minimum = run.ganglion("inspect", model, None)["least_memory_bytes"] >> 20
        for name, budget, tokens in ((NAMES[model], usual, 64), (f"{NAMES[model]}, at its minimum", minimum, 8)):
            flags = ("-p", "Why is the sky blue?", "-n", tokens, *GREEDY, "--draft", "none")
            got = run.ganglion("run", model, budget, *flags)
            rows.append([name, str(budget), f"{got['peak_rss_bytes'] / 2**20:.0f}", number(got["decode_tok_s"])])
    return table(["Model", "Budget, MiB", "Peak, MiB", "Decode"], rows)


def accuracy(run: Run) -> str:
    hub = {"smol135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite1b": "ibm-granite/granite-3.1-1b-a400m-instruct"}

    def score(command: list[Any], model: Path | str, key: str = "perplexity") -> float:
        measure = partial(execute, [*command, model, "--text", run.args.wikitext])
        return float(json.loads(run.once(f"{command[1:]} {model}", measure))[key])

    ours, peer = [GANGLION, "perplexity", "--json"], [sys.executable, HERE / "peer.py", "perplexity"]
    rows = []
    for name in ("F16", "Q4_0", "Q4_K_M"):
        files = [run.gguf(f"{model}-{name}") for model in hub]
        rows.append([f"The {name} file", *(f"{score(it, file):.2f}" for file in files for it in (peer, ours))])
    defaults = (cell for model in hub.values() for cell in ("", f"{score(ours, model):.2f}"))
    q8 = [*ours, "--kv-cache", "q8"]
    moved = (cell for model in hub for cell in ("", f"{score(q8, run.gguf(f'{model}-Q4_K_M'), 'kl_divergence'):.4f}"))
    rows += [["Ganglion's default quantization", *defaults], ["KL divergence of `--kv-cache q8`, on Q4_K_M", *moved]]
    return table(["Perplexity", "SmolLM2-135M: llama.cpp", "Ganglion", "Granite: llama.cpp", "Ganglion"], rows)
