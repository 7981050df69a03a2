"""Print how a mixture's choice of experts repeats while it decodes.

locality.py MODEL.gguf         llama.cpp continues each prompt in prompts/ by 128 tokens
locality.py NAME.route.csv     a trace in the format of github.com/Helldez/BigMoeOnEdge
"""

import argparse
import csv
import ctypes
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import gguf
import llama_cpp as lc
import numpy as np
from llama_cpp._logger import set_verbose
from numpy.typing import NDArray
from peer import Peer

TOKENS = 128
Route = list[set[int]]
"""The experts that one layer chose for each token of one reply."""


def traced(file: Path) -> list[Route]:
    layers: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for row in csv.DictReader(line for line in file.read_text().splitlines() if not line.startswith("#")):
        if row["phase"] == "1":
            layers[row["layer"]][row["step"]].add(int(row["expert"]))
    return [list(steps.values()) for steps in layers.values()]


class Observer:
    """Keeps each router's input and choice, as llama.cpp computes them."""

    TYPES = {"attn_post_norm": np.float32, "ffn_moe_topk": np.int32}

    def __init__(self) -> None:
        self.ggml = ctypes.CDLL(str(next((Path(lc.__file__).parent / "lib").glob("libggml-base.*"))))
        self.ggml.ggml_get_name.restype, self.ggml.ggml_get_data.restype = ctypes.c_char_p, ctypes.c_void_p
        self.rows: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def __call__(self, address: int, asking: bool, _: object) -> bool:
        tensor = ctypes.c_void_p(address)
        name = self.ggml.ggml_get_name(tensor).decode()
        kind, _, layer = name.partition("-")
        if kind not in self.TYPES or not layer.isdigit():
            return not asking
        if not asking:
            data = ctypes.string_at(self.ggml.ggml_get_data(tensor), 4 * self.ggml.ggml_nelements(tensor))
            self.rows[name].append(np.frombuffer(data, self.TYPES[kind]))
        return True


def decoded(file: Path, figures: dict[str, list[float]]) -> Iterator[Route]:
    routers = [tensor.data for tensor in gguf.GGUFReader(file).tensors if tensor.name.endswith("ffn_gate_inp.weight")]
    observer = Observer()
    callback = lc.ggml_backend_sched_eval_callback(observer)
    peer = Peer(argparse.Namespace(model=str(file), no_repack=True, ctx=512, threads=1), 512, callback)
    for prompt in sorted((Path(__file__).parent / "prompts").glob("*.txt")):
        peer.clear()
        tokens = [int(peer.feed(peer.tokenize(prompt.read_text())).argmax())]
        observer.rows.clear()
        for _ in range(TOKENS):
            logits = peer.feed(tokens[-1:])
            assert np.isfinite(logits).all()
            tokens.append(int(logits.argmax()))
        figures["distinct tokens"].append(len(set(tokens[:TOKENS])))
        for layer, router in enumerate(routers):
            route = [set(row.tolist()) for row in observer.rows[f"ffn_moe_topk-{layer}"]]
            for chosen, earlier in zip(route, observer.rows[f"attn_post_norm-{layer - 1}"], strict=False):
                guess = np.argsort(router @ earlier)[-len(chosen) :]
                figures["foreseen a layer earlier"].append(len(chosen & set(guess.tolist())) / len(chosen))
            yield route


def lru_hit_rate(route: Route, capacity: int) -> float:
    """With a cache for each layer, which starts empty."""
    recent: list[int] = []
    hits = 0
    for chosen in route:
        hits += len(chosen & set(recent))
        recent = [*chosen, *(expert for expert in recent if expert not in chosen)][:capacity]
    return hits / sum(map(len, route))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    set_verbose(False)
    lc.llama_backend_init()
    figures: dict[str, list[float]] = defaultdict(list)
    routes = traced(file) if file.suffix == ".csv" else list(decoded(file, figures))
    experts = 1 + max(max(chosen) for route in routes for chosen in route)
    for route in routes:
        for lag in (1, 2, 16, 64):
            figures[f"shared with {lag} before"] += [
                len(a & b) / len(a) for a, b in zip(route, route[lag:], strict=False)
            ]
        figures["experts used"].append(len(set().union(*route)) / experts)
        figures["LRU hits, an eighth cached"].append(lru_hit_rate(route, experts // 8))
        figures["LRU hits, four tokens' worth cached"].append(lru_hit_rate(route, 4 * len(route[0])))
    print(json.dumps({name: round(mean(values), 3) for name, values in figures.items()}))


if __name__ == "__main__":
    main()
