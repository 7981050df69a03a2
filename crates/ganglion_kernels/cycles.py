"""Prints llvm-mca's estimates for the AArch64 kernels' inner loops, as a Markdown table.

Takes the crate's assembly, made as docs/kernels.md says. Needs llvm-mca and llvm-cxxfilt.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

CORES = ["cortex-a53", "cortex-a55", "cortex-a510", "neoverse-n1", "neoverse-n2", "neoverse-v2"]
VARIANTS = {"neon": ("Plain", CORES), "dotprod": ("DotProd", CORES[1:])}
VARIANTS["i8mm"] = ("I8mm", [CORES[2], *CORES[4:]])
ITERATIONS = 100
FORMS = {"Q4_0": "1, false", "Q4_K": "1, true", "Q6_K": "2, false", "Q2_K": "2, true"}
"""The four forms of a stage, by a format that has each: its groups, and whether it has minima."""

Test = Callable[[Counter[str]], bool]


class Function:
    """A function's basic blocks, and which can follow which."""

    def __init__(self, text: str) -> None:
        self.blocks: list[list[str]] = [[]]
        labels = {}
        for line in map(str.strip, text.splitlines()):
            if line.endswith(":"):
                labels[line[:-1]] = len(self.blocks)
                self.blocks.append([])
            elif line[:1].isalpha():
                self.blocks[-1].append(line)
                if re.match(r"(b|bl|br|b\.\w+|[ct]bn?z|ret)\b(?!\w)", line):
                    self.blocks.append([])
        self.successors: list[list[int]] = []
        for index, block in enumerate(self.blocks):
            words = block[-1].split() if block else [""]
            after = [labels[words[-1]]] if words[-1] in labels else []
            if words[0] not in ("b", "br", "ret") and index + 1 < len(self.blocks):
                after.append(index + 1)
            self.successors.append(after)

    def paths_from(self, start: int, avoid: int = -1) -> dict[int, list[int]]:
        """A shortest path to each block that can be reached, nearest first."""
        paths: dict[int, list[int]] = {}
        queue = [[start]]
        for path in queue:
            for block in self.successors[path[-1]]:
                if block not in paths and block != avoid:
                    paths[block] = path
                    queue.append([*path, block])
        return paths

    def code(self, path: list[int]) -> list[str]:
        return [line for block in path for line in self.blocks[block]]

    def loop(self, test: Test) -> list[list[str]]:
        """Each way round the shortest loop whose instructions pass `test`."""
        cycles = (self.paths_from(block).get(block, []) for block in range(len(self.blocks)))
        passing = (c for c in cycles if test(Counter(line.split()[0] for line in self.code(c))))
        cycle = min(passing, key=lambda cycle: len(self.code(cycle)))
        header = next(block for block in self.paths_from(0) if block in cycle)
        outside = self.paths_from(0, avoid=header)

        def rounds(path: list[int]) -> Iterator[list[str]]:
            for block in self.successors[path[-1]]:
                if block == header:
                    yield self.code(path)
                elif block not in path and block not in outside:
                    yield from rounds([*path, block])

        return list(rounds([header]))


def output(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def cycles(code: list[str], core: str) -> float:
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+dotprod,+i8mm"]
    report = output([*command, f"-iterations={ITERATIONS}"], "\n".join(code))
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def main(path: str) -> None:
    found = re.findall(r"^(_R\S+):\n(.*?)^\.Lfunc_end", Path(path).read_text(), re.S | re.M)
    names = output(["llvm-cxxfilt"], "\n".join(name for name, _ in found)).splitlines()
    bodies = dict(zip(names, (body for _, body in found), strict=True))

    def row(label: str, variant: str, kernel: str, test: Test, scale: float = 1) -> None:
        products, cores = VARIANTS[variant]
        pattern = rf"::{products}\b.*::{kernel}"
        (body,) = (body for name, body in bodies.items() if re.search(pattern, name))
        rounds = Function(body).loop(test)
        cells = [
            f"{scale * mean(cycles(code, core) for code in rounds):.0f}" if core in cores else "" for core in CORES
        ]
        print("|", " | ".join([label, variant, *cells]), "|")

    def multiplies(counts: Counter[str]) -> bool:
        return any(counts[name] for name in ("smlal", "sdot", "usdot", "smmla"))

    def counting(**wanted: int) -> Test:
        return lambda counts: all(counts[name] == count for name, count in wanted.items())

    print("| Loop | Variant |", " | ".join(CORES), "|\n|" + "---|" * (len(CORES) + 2))
    for label in ("Q4_0", "Q8_0", "Q4_K", "Q6_K"):
        weights = r"<[\w:]+::" + label.replace("_K", "K")
        for variant in VARIANTS:
            row(f"{label}, 1 token", variant, f"Tile{weights}, 1, 1>", multiplies)
        for variant in VARIANTS:
            tokens = 2 if variant == "neon" else 3
            tile = f"Tile{weights}, 1, {tokens}>"
            row(f"{label}, tile of {tokens}", variant, tile, multiplies, 1 / tokens)
    for label, form in FORMS.items():
        tiles = rf"Tiles<[\w:]+Form<7, 0, {form}>>"
        row(f"Batch, as {label}", "dotprod", tiles, counting(sdot=96), 1 / 3)
        row(f"Batch, as {label}", "i8mm", tiles, counting(smmla=32), 1 / 2)
    for label, count in (("1 token", 1), ("tile of 6", 6)):
        tile = rf"Tile<[\w:]+<2, false>, 1, {count}>"
        row(f"F16, {label}", "neon", tile, counting(fmla=4 * count, fcvtl=2), 32 / count)
    row("Attention, 1 query", "dotprod", "LineProduct>", counting(smlal=8, sshll=0), 8)
    row("Attention, 4 or more", "dotprod", "LineProduct>", counting(sdot=256), 1 / 2)
    row("Attention, 4 or more", "i8mm", "LineProduct>", counting(smmla=128), 1 / 2)


if __name__ == "__main__":
    main(sys.argv[1])
