"""Write the logits that each tiny mixture gives in `transformers`, with sticky routing in place of its own.

This states the rule of docs/routing.md by itself, for a whole sequence at once.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from tiny import ASSETS
from tiny.reference import ORDINARY_TOKENS
from transformers import AutoModelForCausalLM

FAMILIES = ["mixtral", "qwen2moe", "qwen3moe", "qwen35moe", "gemma4moe", "gptoss-bf16", "lfm2moe"]
STRENGTH, SIZE = 1.5, 0.5
TOKENS, KEPT, PATIENCE = 70, 12, 60
MARGIN = 0.03
"""The least lead of the last chosen expert over the next, since rounding could otherwise swap the two."""


class StickyRouter:
    """A forward hook that replaces a router's choices, and notes the last position's margin and substitutes."""

    def __init__(self, layer: int, layers: int) -> None:
        self.bonus = STRENGTH * min(1, 4 * layer / layers) * (0.25 if layer == layers - 1 else 1)
        self.margin, self.substitutes = math.inf, 0

    def __call__(self, router: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
        raw, exact_weights, exact = output
        kind = type(router).__name__
        if kind.startswith("Lfm2"):
            affinity = raw.sigmoid()
            score = affinity + inputs[1]
        else:
            score = affinity = raw if kind.startswith("Gemma4") else raw.softmax(-1)
        relative = score / affinity.gather(1, exact).mean(1, keepdim=True)
        # Every expert is weighed as the router weighs its first choice.
        own = affinity * getattr(router, "per_expert_scale", 1)
        weights = own * exact_weights[:, :1] / own.gather(1, exact[:, :1])
        is_exact = torch.zeros_like(weights, dtype=torch.bool).scatter(1, exact, True)

        (positions, experts), active = score.shape, exact.shape[1]
        slots = max(active, math.floor(SIZE * experts + 0.5))
        used, chosen = torch.zeros(positions, experts), torch.zeros_like(exact)
        for position in range(positions):
            earlier = used[:position].flip(0)[:48]
            counts = (11 / 12) ** torch.arange(len(earlier)) @ earlier
            edge = counts.topk(slots).values[-1].clamp(min=1e-9)
            warmth = counts**2 / (counts**2 + edge**2)
            best = (relative[position] + self.bonus * warmth).topk(active + 1)
            chosen[position] = best.indices[:active]
            used[position, chosen[position]] = 1
        plain = relative[-1].topk(active + 1).values
        self.margin = float(min(best.values[-2] - best.values[-1], plain[-2] - plain[-1]))
        self.substitutes = int((~is_exact[-1, chosen[-1]]).sum())
        return raw, torch.where(is_exact, weights, weights / 2).gather(1, chosen), chosen


def write(folder: Path) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    layers = model.config.get_text_config().num_hidden_layers
    routers = []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):
            routers.append(StickyRouter(int(name.split("layers.")[1].split(".")[0]), layers))
            module.register_forward_hook(routers[-1])

    rng = np.random.default_rng(0)
    tokens: list[int] = []
    substitutes = 0
    while len(tokens) < TOKENS:
        # These routers are sure of themselves, so the kept positions get tokens for which the rule matters.
        for attempt, token in enumerate(rng.permutation(ORDINARY_TOKENS)):
            with torch.inference_mode():
                logits = model(torch.tensor([[*tokens, token]]), use_cache=False).logits[0].numpy()
            count = sum(router.substitutes for router in routers)
            is_telling = count > 0 or len(tokens) < TOKENS - KEPT or attempt > PATIENCE
            if is_telling and min(router.margin for router in routers) >= MARGIN:
                tokens.append(int(token))
                substitutes += count
                break
    print(f"{folder.name}: {substitutes} substitutes")
    expected = {"tokens": np.array(tokens, np.uint32), "logits": logits[-KEPT:]}
    save_file(expected, ASSETS / "sticky" / f"{folder.name}.safetensors")


if __name__ == "__main__":
    write(ASSETS / "tiny-granite")
    for family in FAMILIES:
        write(ASSETS / "families" / family)
