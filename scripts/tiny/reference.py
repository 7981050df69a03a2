"""What `transformers` computes in float32, on tokens chosen so that no decision is a near tie.

Routing and greedy decoding are discontinuous. If two experts or two tokens scored almost alike, a correct engine
could pick the other through rounding alone.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from . import Floats, vocabulary

TOKENS, PROMPT, GREEDY = 150, 16, 24
SHORT_TOKENS, KEPT = 100, 40
"""For smaller files: the length of the input, and how many of its last positions have their logits kept."""
ORDINARY_TOKENS = range(len(vocabulary.CONTROL_TOKENS), vocabulary.SIZE)

ROUTER_MARGIN = 0.2
"""The least lead of the last chosen expert over the next, at every layer and position."""
GREEDY_ROUTER_MARGIN = 0.02
"""The same for greedy tokens, which cannot be redrawn one by one."""


class Reference:
    """The checkpoint in a folder, loaded as any user of `transformers` would load it."""

    def __init__(self, folder: Path, incomplete: str | None = None, **options: Any) -> None:
        """Tensors whose names match `incomplete` may be missing or left over."""
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
        )
        self.model, report = loaded
        assert all(incomplete and re.match(incomplete, name) for names in report.values() for name in names), report
        self.router_margins: list[float] = []
        self.watch_routers(self.model)

    def watch_routers(self, model: Any) -> None:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router: Any, inputs: tuple[torch.Tensor, ...], output: tuple[torch.Tensor, ...]) -> None:
        scores = output[0][-1].topk(self.model.config.num_experts_per_tok + 1).values
        self.router_margins.append(float(scores[-2] - scores[-1]))

    def run(self, tokens: list[int]) -> tuple[Floats, float]:
        """Every position's logits, and the narrowest router margin at the last one."""
        self.router_margins.clear()
        with torch.inference_mode():
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        return logits, min(self.router_margins, default=np.inf)

    def rope_divisors(self) -> Floats:
        """By how much RoPE scaling slows each frequency."""
        scaled = self.model.model.rotary_emb.inv_freq.double().numpy()
        plain = self.model.config.rope_parameters["rope_theta"] ** (-np.arange(len(scaled)) / len(scaled))
        return np.asarray(np.round(plain / scaled, 6), np.float32)

    def extend(self, tokens: list[int], length: int, rng: np.random.Generator) -> list[int]:
        """Add random tokens that are routed decisively."""
        while len(tokens) < length:
            longer = [*tokens, int(rng.choice(ORDINARY_TOKENS))]
            if self.run(longer)[1] >= ROUTER_MARGIN:
                tokens = longer
        return tokens

    def greedy(self, prompt: list[int], margin: float) -> list[int] | None:
        """The greedy continuation, if it is varied, has only ordinary tokens, and each leads by `margin`."""
        reply: list[int] = []
        while len(reply) < GREEDY:
            logits, router_margin = self.run(prompt + reply)
            second, best = np.sort(logits[-1])[-2:]
            reply.append(int(logits[-1].argmax()))
            if best - second < margin or router_margin < GREEDY_ROUTER_MARGIN or reply[-1] not in ORDINARY_TOKENS:
                return None
        return reply if len(set(reply)) >= GREEDY * 2 // 3 else None

    def save_expected(
        self, path: Path, margin: float, rng: np.random.Generator, length: int = TOKENS, kept: int = TOKENS
    ) -> list[int]:
        """Choose tokens, write them with their last logits and a greedy continuation, and return them."""
        opening, greedy = self.extend([], PROMPT - 2, rng), None
        while greedy is None:
            prompt = self.extend(opening, PROMPT, rng)
            greedy = self.greedy(prompt, margin)
        tokens = self.extend(prompt, length, rng)
        logits = self.run(tokens)[0][-kept:]
        save_file({"tokens": np.array(tokens, np.int32), "logits": logits, "greedy": np.array(greedy, np.int32)}, path)
        return tokens
