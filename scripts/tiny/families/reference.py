"""What `transformers` makes of a family's checkpoint, and checks that a mistake in an engine would show."""

import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import FineGrainedFP8Config, Mxfp4Config

from .. import Config, Floats, checkpoint
from .. import reference as plain
from ..reference import KEPT
from .family import Family
from .weights import SCALES, norm_offset

OTHER_TOWERS = r"model\.(visual|vision_tower|audio_tower|embed_vision|embed_audio)\."
QUANTIZATIONS: dict[str, Any] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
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
            method = family.config.get("quantization_config", {}).get("quant_method")
            options = {"quantization_config": QUANTIZATIONS[method](dequantize=True)} if method else {}
            head = rf"model\.layers\.{family.config['num_hidden_layers']}\."
            super().__init__(Path(scratch), f"{OTHER_TOWERS}|{head}", **options)
        self.module = sys.modules[type(self.model).__module__]

    @contextmanager
    def noting_margins(self) -> Iterator[None]:
        """An indexer's choice of blocks counts as routing."""
        select: Any = getattr(self.module, "select_compression_indices", None)

        def noting(scores: torch.Tensor, mask: Any, budget: int, group_size: int, **options: Any) -> Any:
            ranked, chosen = (
                scores[0, -1, : scores.shape[1] // group_size].sort(descending=True)[0],
                budget // group_size,
            )
            self.router_margins += (-4 * ranked[chosen - 1 : chosen + 1].diff()).tolist()
            return select(scores, mask, budget, group_size=group_size, **options)

        with patch.object(self.module, "select_compression_indices", noting, create=True):
            yield

    def run(self, tokens: list[int]) -> tuple[Floats, float]:
        with self.noting_margins():
            return super().run(tokens)

    def _note_routing(self, router: Any, inputs: tuple[torch.Tensor, ...], output: tuple[torch.Tensor, ...]) -> None:
        scores = output[0][-1]
        if self.family.config["model_type"] == "gemma4_text":
            scores = scores.log()
        elif self.family.config.get("use_expert_bias"):
            # A sigmoid moves at most a quarter as far as its input.
            scores = 4 * (scores.sigmoid() + inputs[1])
        elif hasattr(router, "e_score_correction_bias"):
            groups = (4 * (scores.sigmoid() + router.e_score_correction_bias)).view(router.num_group, -1)
            sums, order = groups.topk(2).values.sum(1).sort(descending=True)
            self.router_margins += (-sums[router.topk_group - 1 : router.topk_group + 1].diff()).tolist()
            scores = groups[order[: router.topk_group]].flatten()
        ranked = scores.topk(output[2].shape[-1] + 1).values
        self.router_margins.append(float(ranked[-2] - ranked[-1]))

    def with_half_cache(self, tokens: list[int]) -> Floats:
        attend = self.module.eager_attention_forward

        def rounded(layer: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
            return attend(layer, query, key.half().float(), value.half().float(), *rest, **options)

        with patch.object(self.module, "eager_attention_forward", rounded):
            return self.run(tokens)[0]

    def without_each_kind_of_tensor(self, tokens: list[int]) -> Iterator[tuple[str, Floats]]:
        """The logits with one kind of tensor at its neutral value in every layer."""
        kinds = defaultdict(list)
        for name, values in self.model.state_dict().items():
            if values.is_floating_point() and not re.search(OTHER_TOWERS, name):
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
