"""Say what share of a decoded token goes on the schedule, from a trace of a run in memory.

  ganglion run MODEL -p "Tell a story." -n 96 --ignore-eos --trace run.json
  python3 schedule_cost.py run.json

It is the time in which no thread is inside the model's arithmetic: running the executor, fetching
systems' parameters, lookups, policies and the budget. Tracing itself counts, so this is an upper bound.
"""

import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

ARITHMETIC = {"embed", "rotations", "project", "attend", "output", "predict", "cluster", "merge", "logits", "sample"}


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of `spans`, which are in order of their starts."""
    total = reached = 0.0
    for start, end in spans:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def main(trace: Path) -> None:
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event["name"] in ARITHMETIC)
    starts = sorted(event["ts"] for event in events if event["name"] == "embed" and event["args"]["rows"] == 1)
    tokens = [(end - start, covered([s for s in spans if start <= s[0] < end])) for start, end in pairwise(starts)]
    share = statistics.median(1 - busy / length for length, busy in tokens)
    length = statistics.median(length for length, _ in tokens)
    print(f"{share:.2%} of {length / 1000:.2f} ms, the median of {len(tokens)} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
