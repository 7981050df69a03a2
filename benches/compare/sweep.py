"""Plot both engines' decode speed against the memory that they are given.

  ~/.cache/ganglion-bench/venv/bin/python sweep.py granite1b-Q4_0 --budgets 192 384 768 -o plot.svg

Takes compare.py's flags, and needs matplotlib, which `setup` installs.
"""

from pathlib import Path

import compare
import matplotlib.pyplot as plt

COLORS = {"ganglion": "#1f6fb2", "llama.cpp": "#c2571a"}


def plot(model: str, points: dict[int, compare.Figures], target: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for engine, color in COLORS.items():
        speeds = [figures[engine] for figures in points.values()]
        axes.plot(list(points), speeds, "o-", color=color, label=engine)
        for budget, speed in zip(points, speeds, strict=True):
            axes.annotate(f"{speed:.3g}", (budget, speed), (0, 7), textcoords="offset points", ha="center", color=color)
    axes.set(title=model, xlabel="Memory limit, MiB", ylabel="Decode, tokens a second", xticks=list(points))
    axes.margins(y=0.12)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    flags = compare.parser(__doc__)
    flags.add_argument("--budgets", type=int, nargs="+", required=True, metavar="MIB")
    flags.add_argument("-o", "--output", type=Path, required=True)
    args = flags.parse_args()
    results = {}
    for budget in args.budgets:
        args.memory = budget
        results[budget] = compare.measure(args)
    plot(args.model, results, args.output)
