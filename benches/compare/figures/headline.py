"""The blocks of the README."""

from compare import Figures

from . import evaluation, performance
from .run import Run
from .tables import number, ratio, table


def headline(run: Run) -> str:
    def row(case: str, got: Figures) -> list[str]:
        peers = [name for name in ("llama.cpp", *run.peers(False), *run.peers(True)) if name in got]
        best = max(peers, key=lambda name: got[name])
        return [case, number(got["ganglion"]), f"{number(got[best])} ({best})", ratio(got)]

    rows = [row(f"{name}, decode", run.compare(*case)) for name, case in performance.FROM_FLASH.items()]
    rows += [
        row(f"{name} in memory, {phase}", run.compare(model, *flags))
        for model, name in performance.NAMES.items()
        for phase, flags in performance.PHASES.items()
    ]
    _, sparse = evaluation.dense_peers(run).values()
    rows.append(row("Synthetic sparse 7B with half of its FFN on flash, decode", sparse))
    return table(["Tokens/s", "Ganglion", "Fastest other engine", "Ratio"], rows)


def pipeline(run: Run) -> str:
    def trace() -> str:
        run.example("trace_pipeline", run.pack(performance.GRANITE))
        return (run.scratch / "trace_pipeline.svg").read_text(encoding="utf-8")

    run.pictures["pipeline.svg"] = run.once("pipeline.svg", trace)
    return "![Four layers of one token, with blocking reads, matrix-level overlap and pipelining](assets/pipeline.svg)"
