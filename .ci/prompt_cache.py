"""Check `--prompt-cache` on a real model: a second process reads a long prompt, inside the budget.

usage: prompt_cache.py GANGLION SHARED    Times are printed, and not judged.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accelerator import GRANITE, call, require

BUDGET_MIB = 1024
PROMPT_CHARACTERS = 21_800


def main(ganglion: str, shared: Path, folder: Path) -> None:
    prompt, entries = folder / "prompt.txt", folder / "prompts"
    prompt.write_text((shared / "data/wiki.test.raw").read_text()[:PROMPT_CHARACTERS] + "\nSum that up.")
    command = [str(shared / "bench/capped"), str(BUDGET_MIB), "--", ganglion, "run", GRANITE]
    command += ["--memory", f"{BUDGET_MIB}MiB", "--prompt-file", str(prompt), "-n", "16", "--temp", "0"]

    def run(name: str) -> dict[str, Any]:
        start = time.monotonic()
        result = call(*command, "--prompt-cache", str(entries))
        seconds, peak = time.monotonic() - start, result["peak_rss_bytes"] / 2**20
        tokens = f"{result['reused_tokens']} of {len(result['prompt_tokens'])} tokens reused"
        print(f"{name}: {seconds:.2f} s, {tokens}, {peak:.0f} of {BUDGET_MIB} MiB at the peak", flush=True)
        require(peak <= BUDGET_MIB, "the peak is over the budget")
        return result

    first = run("first process")
    require(first["reused_tokens"] == 0 and len(first["prompt_tokens"]) >= 6000, "too little was computed")
    print(f"the cache takes {sum(path.stat().st_size for path in entries.iterdir()) / 2**20:.0f} MiB")
    with ThreadPoolExecutor() as pool:
        for later in [run("second process"), *pool.map(run, ["one of two at once"] * 2)]:
            require(later["reused_tokens"] == len(first["prompt_tokens"]) - 1, "the prompt was computed again")
            require(later["text"] == first["text"], "the text differs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).parent) as scratch:
        main(sys.argv[1], Path(sys.argv[2]), Path(scratch))
