"""Random values for every parameter of a text model in `transformers`, chosen by the parameter's name."""

import re
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

from .. import Config
from ..weights import LOGIT_SPREAD, ROUTER_SPREAD
from .family import Family, Tensors

ATTENTION_SPREAD = 1.5
BIAS_SPREADS = {"dt_bias": 1.0, "expert_bias": 0.1, "e_score_correction_bias": 0.1}
FINAL_NORM = r"^model\.(embedding_)?norm(_f)?\.|post_norm|hyper_connection_mixer\.hc_norm"
SCALES = r"norm(_\w+)?\.weight$|scale$|scalar$"
"""The parameters that do nothing when they are 1. Other vectors do nothing when they are 0."""


def empty_model(config: Config) -> Any:
    with torch.device("meta"):
        # `transformers` writes its defaults into the dictionaries that it is given.
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))


def parameters(family: Family) -> Tensors:
    """The text model's, without values but for those that are constants of a hash."""
    model = empty_model(family.shaped_like or family.config)
    if family.config.get("ple_layer_ids"):
        model = type(model)(model.config)
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
    return {name: values for name, values in model.state_dict().items() if name not in tied}


def norm_offset(family: Family, name: str) -> float:
    return 0 if "linear_attn" in name or not re.search(SCALES, name) else family.norm_offset


def draw_one(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float64]:
    if re.search(FINAL_NORM, name):
        # With tied embeddings and a positive norm, the likeliest next token would always be the last one.
        signed = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
        return np.asarray(signed * LOGIT_SPREAD / shape[0] ** 0.5)
    if name.endswith("layer_scalar"):
        return rng.uniform(0.5, 0.8, shape)
    if re.search(SCALES, name):
        return rng.uniform(0.5, 1.5, shape)
    if name.endswith("A_log"):
        # Heads that remember for one token, and for dozens.
        return rng.permutation(np.linspace(-4, 0.5, shape[0]))
    if name.endswith(".D"):
        return rng.uniform(0.5, 1.5, shape)
    if name.endswith("sinks"):
        return rng.uniform(2, 5, shape)
    if name.endswith("bias"):
        return rng.normal(0, BIAS_SPREADS.get(name.rpartition(".")[2], 0.3), shape)
    if re.search("embed_tokens|lm_head|embeddings?.weight", name):
        return rng.normal(0, 1, shape)
    return rng.normal(0, shape[-1] ** -0.5, shape)


def draw(family: Family, parameters: Tensors, rng: np.random.Generator) -> Tensors:
    """Values that BF16 and F16 both hold exactly."""
    tensors = {name: values for name, values in parameters.items() if not values.is_floating_point()}
    query_norm = r"\.q_(layer)?norm\."
    last_of_query = query_norm if any(re.search(query_norm, name) for name in parameters) else r"\.q_proj\."
    gains = [(last_of_query, ATTENTION_SPREAD), (r"\.(gate|router|router\.proj)\.weight", ROUTER_SPREAD)]
    for name in [name for name in parameters if name not in tensors]:
        gain = np.prod([gain for pattern, gain in (*gains, *family.gains.items()) if re.search(pattern, name)])
        values = draw_one(name, tuple(parameters[name].shape), rng) * gain - norm_offset(family, name)
        tensors[name] = torch.from_numpy(values).bfloat16().half().bfloat16()
    return tensors
