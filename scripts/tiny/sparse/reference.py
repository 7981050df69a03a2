"""Expected logits, on tokens for which no neuron that matters is near a threshold.

A predictor's mask and FATReLU are discontinuous, as routing is, so rounding alone could flip a close call.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from .. import Config, Weights
from .. import reference as dense
from ..reference import GREEDY, KEPT, ORDINARY_TOKENS, PROMPT, SHORT_TOKENS
from .arithmetic import Activation, Pass, Rules

GREEDY_MARGIN = 0.1
TOLERANCE = 2e-3
"""What the tests allow for a KV cache in half precision."""
MISTAKE = 0.1
"""The least error of any misreading of a model."""


def error(logits: Tensor, expected: Tensor) -> float:
    return float((logits - expected)[-KEPT:].norm() / expected[-KEPT:].norm())


@dataclass(frozen=True)
class Reference:
    config: Config
    weights: Weights
    rules: Rules

    def start(self) -> Pass:
        return Pass(self.config, self.weights, self.rules)

    def logits(self, tokens: list[int]) -> Tensor:
        return self.start().logits(tokens)

    def extend(self, tokens: list[int], length: int, margin: float, rng: np.random.Generator) -> list[int]:
        """Add random tokens that make every decision by `margin`, as a share of its scores' spread."""
        while len(tokens) < length:
            longer, run = [*tokens, int(rng.choice(ORDINARY_TOKENS))], self.start()
            run.logits(longer)
            if all(margins[-1] >= margin for margins in run.margins):
                tokens = longer
        return tokens

    def greedy(self, prompt: list[int]) -> list[int] | None:
        """The greedy continuation, if it is varied, ordinary, and the same whichever close calls flip."""
        reply: list[int] = []
        while len(reply) < GREEDY:
            best = self.logits(prompt + reply)[-1].topk(2)
            reply.append(int(best.indices[0]))
            if best.values[0] - best.values[1] < GREEDY_MARGIN or reply[-1] not in ORDINARY_TOKENS:
                return None
        # These tokens cannot be redrawn one by one, so they face several times half precision's error.
        noise = torch.Generator().manual_seed(0)
        for _ in range(16):
            run = replace(self.start(), cache=lambda kv: kv * (1 + 1e-3 * torch.randn(kv.shape, generator=noise)))
            if run.logits(prompt + reply[:-1])[-GREEDY:].argmax(-1).tolist() != reply:
                return None
        return reply if len(set(reply)) >= GREEDY * 2 // 3 else None

    def misreadings(self) -> Iterator["Reference"]:
        rules = self.rules
        others = [name for name in get_args(Activation) if name != rules.activation]
        wrong = [replace(rules, activation=name, parameter=rules.parameter or 0.5) for name in others]
        if rules.predictor:
            wrong.append(replace(rules, predictor=None))
            wrong.append(replace(rules, predictor="normed" if rules.predictor == "residual" else "residual"))
            wrong.append(replace(rules, threshold=0, inclusive=not rules.inclusive))
        yield from (replace(self, rules=other) for other in wrong)
        if (self.config.get("sliding_window") or SHORT_TOKENS) < SHORT_TOKENS:
            yield replace(self, config=self.config | {"sliding_window": None})

    def check_against_transformers(self, tokens: list[int]) -> None:
        """Without its predictor and with an activation that `transformers` has, it is a model of theirs."""
        activation: Activation = "relu" if self.rules.activation == "relu" else "silu"
        kind = {"bamboo": "mistral", "turbosparsemixtral": "mixtral"}.get(self.config["model_type"], "llama")
        tensors = {name: values for name, values in self.weights.items() if "predictor" not in name}
        config = self.config | {"model_type": kind, "hidden_act": activation}
        with TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(config))
            safetensors.numpy.save_file(tensors, Path(scratch, "model.safetensors"), {"format": "pt"})
            theirs, _ = dense.Reference(Path(scratch)).run(tokens)
        assert error(replace(self, rules=Rules(activation)).logits(tokens), torch.from_numpy(theirs)) < 2e-5

    def check(self, tokens: list[int]) -> None:
        self.check_against_transformers(tokens)
        run = self.start()
        exact = run.logits(tokens)
        halved = error(replace(self.start(), cache=lambda kv: kv.half().float()).logits(tokens), exact)
        mistakes = [error(wrong.logits(tokens), exact) for wrong in self.misreadings()]
        print(self.rules, f"{halved=:.4f}", np.round(mistakes, 2))
        assert halved < TOLERANCE / 2 and min(mistakes) > MISTAKE, (halved, mistakes)
        for mask in run.masks:
            rates = mask.float().mean(0)
            assert 0.12 < rates.mean() < 0.35 and rates.median() < 0.2 and rates.quantile(0.97) > 0.7, rates

    def save(self, path: Path, tokens: list[int], greedy: list[int] | None = None, kept: int = KEPT) -> None:
        self.check(tokens)
        expected = {"tokens": np.array(tokens, np.int32), "logits": self.logits(tokens)[-kept:].numpy()}
        safetensors.numpy.save_file(expected | ({"greedy": np.array(greedy, np.int32)} if greedy else {}), path)

    def save_expected(self, path: Path, margin: float, rng: np.random.Generator) -> list[int]:
        """Choose tokens, write them with their logits and a greedy continuation, and return them."""
        opening, greedy = self.extend([], PROMPT - 2, margin, rng), None
        while greedy is None:
            prompt = self.extend(opening, PROMPT, margin, rng)
            greedy = self.greedy(prompt)
        tokens = self.extend(prompt, SHORT_TOKENS, margin, rng)
        self.save(path, tokens, greedy)
        return tokens
