"""What `transformers` makes of a family's checkpoint, and checks that a mistake in an engine would show."""

import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import Mxfp4Config

from .. import Config, Floats, checkpoint
from .. import reference as plain
from ..reference import KEPT
from .family import Family
from .weights import SCALES, norm_offset

OTHER_TOWERS = r"model\.(visual|vision_tower|audio_tower|embed_vision|embed_audio)\."
HALF_CACHE = 1e-3
"""The most that a KV cache in half precision may cost: half of what the tests allow."""
MISTAKE = 0.02
"""The least error of any misreading of a model."""


def error(logits: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(logits[-KEPT:] - expected[-KEPT:]) / np.linalg.norm(expected[-KEPT:]))


class Reference(plain.Reference):
    """A family's checkpoint, with `changes` to its text model's config."""

    def __init__(self, family: Family, changes: Config | None = None) -> None:
        self.family = family
        with TemporaryDirectory() as scratch:
            checkpoint.save_json(Path(scratch, "config.json"), family.published_config(changes or {}))
            shutil.copy(family.folder / "model.safetensors", scratch)
            options = {"quantization_config": Mxfp4Config(dequantize=True)}
            super().__init__(Path(scratch), OTHER_TOWERS, **(options if "quantization_config" in family.config else {}))

    def _note_routing(self, router: Any, inputs: tuple[torch.Tensor, ...], output: tuple[torch.Tensor, ...]) -> None:
        scores = output[0][-1]
        if self.family.config["model_type"] == "gemma4_text":
            scores = scores.log()
        elif self.family.config.get("use_expert_bias"):
            # A sigmoid moves at most a quarter as far as its input.
            scores = 4 * (scores.sigmoid() + inputs[1])
        ranked = scores.topk(output[2].shape[-1] + 1).values
        self.router_margins.append(float(ranked[-2] - ranked[-1]))

    def with_half_cache(self, tokens: list[int]) -> Floats:
        module = sys.modules[type(self.model).__module__]
        attend = module.eager_attention_forward

        def rounded(layer: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
            return attend(layer, query, key.half().float(), value.half().float(), *rest, **options)

        with patch.object(module, "eager_attention_forward", rounded):
            return self.run(tokens)[0]

    def without_each_kind_of_tensor(self, tokens: list[int]) -> Iterator[tuple[str, Floats]]:
        """The logits with one kind of tensor at its neutral value in every layer."""
        kinds = defaultdict(list)
        for name, values in self.model.state_dict().items():
            if not re.search(OTHER_TOWERS, name):
                kinds[re.sub(r".*layers\.\d+\.", "", name)].append(values)
        for kind, tensors in kinds.items():
            saved = [values.clone() for values in tensors]
            for values in tensors:
                values.fill_(1 - norm_offset(self.family, kind) if re.search(SCALES, kind) else 0)
            yield kind, self.run(tokens)[0]
            for values, original in zip(tensors, saved, strict=True):
                values.copy_(original)

    def check(self, tokens: list[int]) -> None:
        exact = self.run(tokens)[0]
        halved = error(self.with_half_cache(tokens), exact)
        wrong = {str(change): Reference(self.family, change).run(tokens)[0] for change in self.family.misreadings}
        wrong |= self.without_each_kind_of_tensor(tokens)
        least, mistake = min((error(logits, exact), name) for name, logits in wrong.items())
        print(
            f"{self.family.name}: a half-precision cache costs {halved:.5f}; the least mistake {least:.3f}, {mistake}"
        )
        assert 0 < halved < HALF_CACHE and least > MISTAKE
