"""Judge `ganglion plan`: its predicted speed against runs, and its plan against a sweep.

  python3 plans.py target/release/ganglion granite.pack --memory 384MiB [--device plans/oneplus-12.ron]

The sweep changes one setting of the plan at a time. The fastest of many noisy runs is partly luck,
so the best few, and all of their changes together, then meet the plan afresh in alternating runs.
The gap is by how much the best of them beats the plan there, in medians. Prints one line of JSON.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

Change = dict[str, str]
PROMPT = "Write a long story about a lighthouse keeper."


def output_of(command: list[str]) -> dict[str, float]:
    done = subprocess.run([*command, "--json"], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    result: dict[str, float] = json.loads(done.stdout)
    return result


def edited(plan: str, change: Change) -> str:
    for key, value in change.items():
        pattern = r"(?s)(?<=\n    hot_set: )\[.*\]" if key == "hot_set" else rf"(?<=[ (]{key}: )[^,]+"
        plan = re.sub(pattern, value, plan, count=1)
    return plan


def sweep(plan: str, report: dict[str, float]) -> list[Change]:
    """Other values of each setting that bears on decoding one sequence of this kind of model."""
    values = {"stream": ['"4MiB"', '"10MiB"', '"24MiB"', '"48MiB"'], "read_depth": ["4", "16", "64"]}
    if report["cold_bytes"] > 0:
        values = {"stream": ['"4MiB"', '"32MiB"'], "read_depth": ["32", "128"], "prefetch_depth": ["0", "4"]}
        values |= {"cold": ["0.10", "0.25", "0.40", "0.55", "0.70"], "longest_read": ['"8KiB"', '"24KiB"']}
    elif report["watched_tokens"] > 0:
        values |= {"prefetch_depth": ["0", "3", "5", "7", "9"], "hot_set": ["[]"]}
    else:
        values |= {"prefetch_depth": ["0", "8", "64"]}
    values["threads"] = ["1", "2"]
    changes = [{key: value} for key, each in values.items() for value in each]
    return [change for change in changes if edited(plan, change) != plan]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--memory", required=True)
    parser.add_argument("--device", help="a profile whose flash is simulated")
    parser.add_argument("-n", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--finalists", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="of the final")
    options = parser.parse_args()
    device = ["--device", options.device] if options.device else []

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "plan.ron"
        report = output_of(
            [options.binary, "plan", options.model, "--memory", options.memory, "-o", str(path), *device]
        )
        plan = path.read_text()

        def speed(change: Change, seed: int) -> float:
            path.write_text(edited(plan, change))
            command = [options.binary, "run", options.model, "--plan", str(path), "-p", PROMPT, *device]
            command += ["--draft", "none"]
            rate = output_of([*command, "-n", str(options.n), "--ignore-eos", "--seed", str(seed)])["decode_tok_s"]
            print(f"{rate:8.2f}  {change or 'the plan'}", file=sys.stderr)
            return rate

        first = speed({}, 0)
        best = sorted(sweep(plan, report), key=lambda change: -speed(change, 0))[: options.finalists]
        together = {key: value for change in reversed(best) for key, value in change.items()}
        finalists = [{}, *best, *([together] if together not in best else [])]
        rounds = [[speed(change, seed + 1) for change in finalists] for seed in range(options.rounds)]

    measured = statistics.median([first, *(rates[0] for rates in rounds)])
    gaps = [statistics.median(rates[at] / rates[0] for rates in rounds) - 1 for at in range(1, len(finalists))]
    predicted = report["predicted_decode_tok_s"]
    figures = {"predicted": predicted, "measured": measured, "error": predicted / measured - 1, "gap": max(gaps)}
    rival = {"rival": finalists[1 + gaps.index(max(gaps))], "bottleneck": report["bottleneck"]}
    print(json.dumps({key: round(value, 3) for key, value in figures.items()} | rival))


if __name__ == "__main__":
    main()
