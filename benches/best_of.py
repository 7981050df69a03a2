"""Time `ganglion run --best-of N` against one reply, in alternating pairs of runs.

  python3 best_of.py target/release/ganglion granite.pack --memory 384MiB

Every candidate has the same number of tokens, and the two runs of a pair have the same seed. The time
without the load is the engine's own, from the request to the last token. All figures are medians.
"""

import argparse
import json
import statistics
import subprocess
import time
from typing import NamedTuple


class Run(NamedTuple):
    process_s: float
    without_load_s: float
    flash_mib_per_step: float


def measure(command: list[str]) -> Run:
    start = time.perf_counter()
    output = subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout
    process = time.perf_counter() - start
    reply = json.loads(output)
    steps = len(reply["tokens"]) - 1
    decoded = sum(candidate["token_count"] - 1 for candidate in reply["candidates"]) or steps
    engine = len(reply["prompt_tokens"]) / reply["prefill_tok_s"] + decoded / reply["decode_tok_s"]
    return Run(process, engine, reply["decode_flash_bytes"] / steps / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--memory", default="384MiB")
    parser.add_argument("--best-of", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("-n", type=int, default=128, help="tokens in each reply, at least 2")
    parser.add_argument("--prompt", default="Tell a story about a lighthouse keeper.")
    options = parser.parse_args()

    command = [options.binary, "run", options.model, "--memory", options.memory, "-p", options.prompt]
    command += ["-n", str(options.n), "--ignore-eos", "--json", "--draft", "none"]
    pairs: list[tuple[Run, Run]] = []
    for seed in range(options.pairs):
        plain = [*command, "--seed", str(seed)]
        pairs.append((measure(plain), measure([*plain, "--best-of", str(options.best_of)])))

    print(f"{'':20}{'one':>10}{f'best of {options.best_of}':>12}{'ratio':>8}")
    for index, name in enumerate(Run._fields):
        one, best = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
        ratios = [several[index] / single[index] for single, several in pairs if single[index] > 0]
        ratio = f"{statistics.median(ratios):.2f}" if ratios else "-"
        print(f"{name:20}{one:10.2f}{best:12.2f}{ratio:>8}")


if __name__ == "__main__":
    main()
