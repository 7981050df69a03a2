"""Markdown tables of speeds."""

from collections.abc import Iterable

from compare import Figures

from .run import Run


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def number(value: float) -> str:
    """Three significant digits, or all of a larger number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def engines(run: Run, from_flash: bool) -> list[str]:
    return ["llama.cpp", *run.peers(from_flash), "Ganglion", "Ratio"]


def speeds(run: Run, figures: Figures) -> list[str]:
    """The cells under `engines`. A peer that could not run the case has a dash."""
    names = ["llama.cpp", *run.peers("hit_rate" in figures), "ganglion"]
    return [*(number(figures[name]) if name in figures else "–" for name in names), ratio(figures)]


def ratio(figures: Figures) -> str:
    value = figures["ratio"]
    return f"**{value:.{1 if value >= 3 else 2}f}×**"
