"""The parts of `make_tiny_models.py` and `make_tiny_ggufs.py`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Weights = dict[str, Floats]
"""Tensors under the names that published checkpoints give them."""

ASSETS = Path(__file__).resolve().parents[2] / "assets"
