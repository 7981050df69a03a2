"""Check the recording format against NumPy itself, in both directions.

usage: recording.py COPY_RECORDING      the built example of that name
       recording.py --fixture 1 FILE    writes the sample in assets/formats/version-1.npz
       recording.py --fixture 2 FILE    writes the one in crates/ganglion_trace/tests/data/neurons.npz
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
HEADER = {
    "format": "ganglion recording",
    "version": 1,
    "model": 'tiny "é"',
    "hidden": 2,
    "output_bytes": 5 << 30,
    "first_cache_bytes": 8192,
}


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"recording: {message}")


def header(**changes: object) -> Any:
    text = json.dumps(HEADER | changes, ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8)


def version_1() -> Arrays:
    """A prompt of two rows, a step that only resizes the cache, and an abandoned one."""
    columns: dict[str, dict[str, list[Any]]] = {
        "<i8": {
            "layer_experts": [1, 3],
            "layer_active": [0, 2],
            "layer_fixed_bytes": [10, 20],
            "cluster_layer": [0, 1, 1, 1],
            "cluster_expert": [0, 0, 1, 2],
            "cluster_bytes": [100, 200, 200, 200],
            "cluster_slot_bytes": [4096] * 4,
            "cluster_class": [0, 1, 1, 1],
            "step_cache_bytes": [-1, 6 << 30, 0],
            "step_row_offsets": [0, 2, 2, 3],
            "step_record_offsets": [0, 2, 2, 3],
            "row_token": [2**32 - 1, -1, 0],
            "record_choice_offsets": [0, 0, 2, 3],
            "record_next_score_offsets": [0, 6, 6, 6],
            "record_score_offsets": [0, 0, 6, 6],
            "record_input_offsets": [0, 0, 4, 4],
        },
        "bool": {"step_decode": [False, False, True]},
        "<u4": {
            "row_sequence": [7] * 3,
            "row_position": [0, 1, 2],
            "choice_row": [1, 1, 0],
            "choice_expert": [2, 0, 0],
        },
        "<f4": {
            "choice_weight": [0.75, 0.25, 1],
            "next_scores": [1, 2, 3, 4, 5, 6],
            "scores": [0.5] * 6,
            "inputs": [-1, 1, -2, 2],
        },
    }
    arrays = {name: np.array(values, dtype) for dtype, group in columns.items() for name, values in group.items()}
    return {"header": header()} | arrays


def version_2() -> Arrays:
    """What `version_1` becomes when it is copied."""
    return version_1() | {
        "header": header(version=2),
        "layer_bundle_bytes": np.zeros(2, "<i8"),
        "layer_gate_bytes": np.zeros(2, "<i8"),
        "cluster_neurons": np.zeros(4, "<i8"),
        "first_heats": np.zeros(0, "<f4"),
        "read_sizes": np.zeros(0, "<u8"),
        "read_rates": np.zeros(0, "<u8"),
        "step_cold_share": np.full(3, np.nan, "<f4"),
        "record_mask_offsets": np.zeros(4, "<i8"),
        "predicted": np.zeros(0, "<u8"),
        "open": np.zeros(0, "<u8"),
    }


def masks(*routes: Iterable[int]) -> Any:
    """Two words for each route, in which the bits of its neurons are set."""
    bits = [np.isin(np.arange(128), list(neurons)) for neurons in routes]
    return np.packbits(bits, bitorder="little").view("<u8")


def neurons() -> Arrays:
    """The same run, with a mixture that is read by neuron."""
    return version_2() | {
        "layer_bundle_bytes": np.array([0, 3], "<i8"),
        "layer_gate_bytes": np.array([0, 1], "<i8"),
        "cluster_neurons": np.array([0, 66, 66, 66], "<i8"),
        "first_heats": np.array([0, 0.25, 0.5, 1], "<f4"),
        "read_sizes": np.array([4096, 1 << 20], "<u8"),
        "read_rates": np.array([400_000_000, 5_000_000_000], "<u8"),
        "step_cold_share": np.array([1, np.nan, 0.25], "<f4"),
        "record_mask_offsets": np.array([0, 0, 4, 4], "<i8"),
        "predicted": masks(range(66), [1, 2]),
        "open": masks([63, 65], [2]),
    }


def widened(arrays: Arrays) -> Arrays:
    """Each array in the widest type of its kind."""
    widest = {"f": "<f8", "u": "<u8", "i": "<i8", "b": "<i8"}
    return {name: array.astype(widest[array.dtype.kind]) for name, array in arrays.items()}


def main(program: str, folder: Path) -> None:
    def copy(arrays: Arrays, save: Any = np.savez) -> str:
        """What the program says when it copies `arrays` to out.rec."""
        save(folder / "in.npz", **arrays)
        done = subprocess.run([program, folder / "in.npz", folder / "out.rec"], capture_output=True, text=True)
        require(done.returncode in (0, 1), f"a crash: {done.stderr}")
        return done.stderr

    for arrays, expected in [
        (version_1(), version_2()),
        (neurons(), neurons()),
        (widened(neurons()) | {"notes": np.eye(2)}, neurons()),
    ]:
        require(copy(arrays) == "", "a file that NumPy saved was refused")
        with np.load(folder / "out.rec") as copied:
            require(set(copied) == set(expected), f"the arrays are {list(copied)}")
            for name, array in expected.items():
                is_equal = np.array_equal(copied[name], array, equal_nan=True)
                require(copied[name].dtype == array.dtype and is_equal, f"{name} differs")

    require("savez_compressed" in copy(neurons(), np.savez_compressed), "compression is not refused by name")
    require("neither a recording" in copy({"weights": np.eye(2)}), "another archive is not refused")
    require("version 3" in copy({"header": header(version=3)}), "a newer version is not refused")
    require("lacks" in copy(version_1() | {"header": header(version=2)}), "missing arrays are not refused")
    mistakes: list[tuple[str, Any, str]] = [
        ("choice_expert", [3, 0, 0], "expert 3 of 3"),
        ("choice_row", [1, 0, 0], "row order"),
        ("choice_row", [1.0, 1.0, 0.0], "integers"),
        ("cluster_layer", [0, 1, 1, 2], "cluster 3"),
        ("cluster_class", [0, 1, 1, 2**40], "class"),
        ("layer_experts", [1, 2**40], "no cluster"),
        ("step_row_offsets", [0, 2**60, 2, 3], "step_row_offsets"),
        ("step_row_offsets", [0, 2, 1, 3], "from 2 to 1"),
        ("step_record_offsets", [0, 3, 3, 3], "more than the model's 2 layers"),
        ("record_input_offsets", [0, 1, 4, 4], "1 inputs"),
        ("row_token", [0, -2, 0], "-2"),
        ("row_position", [0, 1], "too short"),
        ("inputs", [0.0] * 5, "too many"),
        ("scores", np.ones((2, 3)), "one-dimensional"),
        ("layer_gate_bytes", [0, 3], "a gate of 3 bytes"),
        ("layer_bundle_bytes", [0, 2**62], "66 bundles"),
        ("cluster_neurons", [0, 66, 65, 66], "differ"),
        ("cluster_neurons", [2**40, 66, 66, 66], "more than 67108864 neurons"),
        ("first_heats", [0.0], "1 heats"),
        ("read_sizes", [4096, 4096], "two rows"),
        ("read_rates", [1, 2, 3], "too many"),
        ("step_cold_share", [0.0, -0.5, 0.0], "cold share"),
        ("record_mask_offsets", [0, 0, 0, 0], "0 words"),
        ("record_mask_offsets", [0, 2, 4, 4], "layer 0 has 2 words"),
        ("predicted", masks(range(67), [2]), "past its 66"),
        ("open", masks([], [0]), "not predicted"),
        ("open", masks([]), "too short"),
    ]
    for name, values, message in mistakes:
        said = copy(neurons() | {name: np.array(values)})
        require(message in said, f"with {name} = {values}: {said or 'accepted'}")
    print(f"NumPy {np.__version__} and Ganglion read each other's recordings")


if __name__ == "__main__":
    if sys.argv[1] == "--fixture":
        np.savez(sys.argv[3], **{"1": version_1, "2": neurons}[sys.argv[2]]())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(sys.argv[1], Path(scratch))
