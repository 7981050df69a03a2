"""The plot of decode speed against the memory limit."""

import io

from compare import Figures

COLORS = ["#1f6fb2", "#c2571a", "#2e8b57", "#8a5fb0", "#777777"]


def speed_against_memory(title: str, points: dict[int, Figures], peers: list[str]) -> str:
    import matplotlib.pyplot as plt  # `--help` works before `setup` has installed it

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for index, engine in enumerate(["ganglion", *peers]):
        speeds = {budget: figures[engine] for budget, figures in points.items() if engine in figures}
        color = COLORS[index % len(COLORS)]
        axes.plot(list(speeds), list(speeds.values()), "o-", color=color, label=engine if index else "Ganglion")
    axes.set(title=title, xlabel="Memory limit, MiB", ylabel="Decode, tokens/s", xticks=list(points))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="upper left")
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
