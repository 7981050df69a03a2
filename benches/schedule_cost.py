"""Say what share of a decoded token goes on the schedule, and what share runs on one thread.

  ganglion run MODEL -p "Tell a story." -n 96 --ignore-eos --draft none --trace run.json
  python3 schedule_cost.py run.json

The first is the time in which no thread is inside the model's arithmetic: running the executor, fetching
systems' parameters, lookups, policies and the budget. The second is the time in which no tiles are on offer
to other threads. Neither counts the waits for flash. Tracing itself counts, so both are upper bounds.
"""

import json
import statistics
import sys
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Any

ARITHMETIC = {"embed", "rotations", "project", "attend", "output", "predict", "cluster", "merge", "logits", "sample"}
ARITHMETIC |= {"shared", "predict neurons", "neurons"}

Span = tuple[float, float]


def covered(spans: list[Span]) -> float:
    """The length of the union of `spans`, which are in order of their starts."""
    total = reached = 0.0
    for start, end in spans:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def share_outside(events: list[Any], names: set[str], tokens: list[Span]) -> float:
    """The median share of a token in which there is neither a span with one of these names nor a stall."""
    chosen = (event for event in events if event["name"] in names or event.get("cat") == "stall")
    spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in chosen)
    return statistics.median(
        1 - covered(spans[bisect_left(spans, (start,)) : bisect_left(spans, (end,))]) / (end - start)
        for start, end in tokens
    )


def main(trace: Path) -> None:
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    starts = sorted(event["ts"] for event in events if event["name"] == "embed" and event["args"]["rows"] == 1)
    tokens = list(pairwise(starts))
    length = statistics.median(end - start for start, end in tokens)
    print(f"A token takes {length / 1000:.2f} ms, the median of {len(tokens)}")
    print(f"The schedule: {share_outside(events, ARITHMETIC, tokens):.2%}")
    print(f"On one thread: {share_outside(events, {'tiles'}, tokens):.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
