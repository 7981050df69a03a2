"""A family's checkpoint and its expectations."""

import numpy as np
import safetensors.torch

from .. import checkpoint
from ..reference import KEPT, SHORT_TOKENS
from . import heads, weights
from .family import Family
from .reference import Reference


def make_family(family: Family) -> None:
    rng = np.random.default_rng(family.seed)
    tensors = weights.draw(family, weights.parameters(family), rng)
    if family.has_head:
        tensors |= heads.published(family)
    if family.layout:
        tensors = family.layout(tensors, rng)
    checkpoint.save_json(family.folder / "config.json", family.published_config({}))
    separate = {name: values.clone() for name, values in tensors.items()}
    safetensors.torch.save_file(separate, family.folder / "model.safetensors", {"format": "pt"})
    if family.shaped_like:
        return
    reference = Reference(family)
    path = family.folder / "expected.safetensors"
    reference.check(reference.save_expected(path, family.greedy_margin, rng, SHORT_TOKENS, KEPT))
    if family.has_head:
        heads.save_head_drafts(reference)
