"""Measure every figure in the manual's performance pages on this machine, and write their tables and plots.

Run it as root, for the memory limits, on an otherwise idle machine with 30 GB of free disk.
"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from compare import ROOT

from . import evaluation, headline, performance
from .run import Run

# A block of a page is between `<!-- NAME -->` and `<!-- end -->`, and the function NAME makes it.
BLOCK = re.compile(r"(?<=<!-- )(?!end )(\w+)( -->\n)(.*?)(?=<!-- end -->)", re.DOTALL)
PAGES = {"docs/performance.md": performance, "docs/evaluation.md": evaluation, "README.md": headline}


def fill(page: str, run: Run) -> str:
    def block(match: re.Match[str]) -> str:
        print(f"\n== {match[1]}", file=sys.stderr)
        make: Callable[[Run], str] = getattr(PAGES[page], match[1])
        text = make(run)
        print(text, file=sys.stderr)
        return f"{match[1]}{match[2]}{text}\n"

    return BLOCK.sub(block, (ROOT / page).read_text(encoding="utf-8"))


def arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser("measure", description=__doc__)
    flags.add_argument("wikitext", type=Path, help="WikiText-2's wiki.test.raw, for prompts and perplexity")
    peer = "another engine for the runs {}, as for compare.py's --llama-bench"
    flags.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help=peer.format("in memory"))
    flags.add_argument(
        "--flash-peer", action="append", default=[], metavar="NAME=COMMAND", help=peer.format("under a memory limit")
    )
    flags.add_argument("--resume", action="store_true", help="keep what an interrupted run of this build measured")
    args = flags.parse_args()
    if not args.wikitext.is_file():
        flags.error(f"{args.wikitext} is not a file")
    return args


def main() -> None:
    with Run(arguments()) as run:
        # Nothing is written until all is measured, so that the pages never mix two runs.
        texts = {page: fill(page, run) for page in PAGES}
        for page, text in texts.items():
            (ROOT / page).write_text(text, encoding="utf-8")
        for name, svg in run.pictures.items():
            (ROOT / "assets" / name).write_text(svg, encoding="utf-8")


main()
