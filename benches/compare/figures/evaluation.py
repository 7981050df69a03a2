"""The blocks of docs/evaluation.md."""

import sys

from compare import HERE, ROOT, Figures, execute

from .run import GANGLION, Run
from .tables import number, speeds, table

SPARSE, MOE = "sparse7b", "sparse47b"
# The budgets that leave half of the 7B's feed-forward weights on flash, and that are 60% of its GGUF file.
HALF_ON_FLASH, SMALLER = 2795, 2350
# The paper's 7 and 19 GB, for a quarter of the 47B's layers, in MiB.
MOE_BUDGETS = {"1.75 GB": 1669, "4.75 GB": 4530}


def dense_peers(run: Run) -> dict[str, Figures]:
    return {
        "7B in memory": run.compare(SPARSE, "-n 32", "code math"),
        "7B, half of the FFN on flash": run.compare(SPARSE, f"--memory {HALF_ON_FLASH} -n 16", "code math"),
    }


def evaluate(run: Run, flags: str) -> str:
    """One table from evaluate.py."""

    def measure() -> str:
        output = execute([sys.executable, "-B", HERE / "evaluate.py", run.pack(SPARSE), *more, *flags.split()], ROOT)
        return output[output.index("|") :].rstrip()

    more = ["--ganglion", GANGLION]
    return str(run.once(f"evaluate.py {flags}", measure))


def cell(markdown: str, row: list[str], column: str) -> float:
    header, *rows = ([text.strip() for text in line.split("|")[1:-1]] for line in markdown.splitlines())
    return float(next(cells for cells in rows if cells[: len(row)] == row)[header.index(column)])


def decode(run: Run) -> str:
    return evaluate(run, "--parts decode -n 32")


def prefill(run: Run) -> str:
    return evaluate(run, "--parts prefill --on-flash 0 0.5")


def latency(run: Run) -> str:
    return evaluate(run, "--parts latency --systems default --on-flash 0.5")


def ablation(run: Run) -> str:
    return evaluate(run, "--parts ablation -n 24")


def simulated_phone(run: Run) -> str:
    return evaluate(run, "--parts decode -n 32 --on-flash 0.5 --systems default --device plans/oneplus-12.ron")


def moe(run: Run) -> Figures:
    return run.compare(MOE, f"--memory {MOE_BUDGETS['4.75 GB']} -n 24", "code math")


def beside_the_paper(run: Run) -> str:
    in_memory, from_flash = dense_peers(run).values()
    smaller = run.ganglion("bench", SPARSE, SMALLER, "--ctx", 512, "--prefill", 32, "-n", 96)["decode_tok_s"]
    decoded, prefilled, latencies = decode(run), prefill(run), latency(run)
    # These are measured now, so that the 7B need not be written again after the 47B.
    ablation(run)
    simulated_phone(run)
    ours = ["50%", "Ganglion"]
    baseline = cell(decoded, ours, "Mean") / cell(decoded, ["50%", "LLM in a Flash"], "Mean")
    slowdown = cell(prefilled, ours, "512 tokens") / cell(prefilled, ["0%", "Ganglion"], "512 tokens")

    def against_llama(figures: Figures) -> float:
        return figures["ganglion"] / figures["llama.cpp"]

    rows = [
        ("Decode with half of the FFN on flash, × llama.cpp", "24.6 to 25.4", against_llama(from_flash)),
        ("The same, × LLM in a Flash", "3.8 to 3.9", baseline),
        ("The same, P99 latency ÷ mean", "1.79", cell(latencies, ours, "P99 ÷ mean")),
        ("Prefill of 512 tokens with half on flash, ÷ its speed in memory", "", slowdown),
        ("Decode in memory, × llama.cpp", "1.64 to 2.24", against_llama(in_memory)),
        ("Decode in 40% less memory, × llama.cpp in memory", "1", smaller / in_memory["llama.cpp"]),
        ("47B in 19 GB, × llama.cpp (here a quarter of both)", "21.2", against_llama(moe(run))),
    ]
    return table(["7B unless stated", "Paper", "Here, synthetic"], ([*row, number(here)] for *row, here in rows))


def beside_other_engines(run: Run) -> str:
    cases = dense_peers(run) | {"47B, 8 layers, in 4.75 GB": moe(run)}
    names = ["llama.cpp", *run.peers(False) | run.peers(True)]
    rows = (
        [case, *(number(got[name]) if name in got else "–" for name in names), *speeds(run, got)[-2:]]
        for case, got in cases.items()
    )
    return table(["Decode", *names, "Ganglion", "Ratio"], rows)


def moe_budgets(run: Run) -> str:
    rows = []
    for name, budget in MOE_BUDGETS.items():
        got = run.ganglion("bench", MOE, budget, "--ctx", 512, "--prefill", 32, "-n", 64)
        rows.append([name, number(got["decode_tok_s"]), f"{1 - got['cache_hit_rate']:.1%}"])
    return table(["47B, 8 layers", "Decode", "Misses"], rows)
