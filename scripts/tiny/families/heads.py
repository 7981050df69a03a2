"""Drafting heads, and the logits that `transformers` gives for a few draft tokens in a row."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from .. import checkpoint
from ..reference import ORDINARY_TOKENS
from . import gemma4, weights
from .family import Family, Tensors
from .reference import Reference

DRAFTS, MARGIN = 3, 0.05

QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}

Step = Callable[[list[int]], torch.Tensor]
"""Gives the logits of the next draft token, after a prompt, its first token and any draft tokens."""


def head_of(model: Any) -> Any:
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = [kind for kind in getattr(config, "layer_types", []) if "linear" not in kind][:1]
    return MtpModel(model, 1)


def draw(family: Family) -> Tensors:
    """A multi-token-prediction head, under `transformers`' own names."""
    with torch.device("meta"):
        parameters = head_of(weights.empty_model(family.config)).state_dict()
    own = {name: values for name, values in parameters.items() if name.startswith("layers.")}
    return weights.draw(family, own, np.random.default_rng([family.seed, 1]))


def published(family: Family) -> Tensors:
    """That head as a checkpoint names it."""
    tensors = {}
    for name, values in draw(family).items():
        module, rest = name.removeprefix("layers.0.").split(".", 1)
        if family.config["model_type"].startswith("qwen"):
            tensors[f"mtp.{QWEN_NAMES.get(module, module)}.{rest}"] = values
        else:
            module = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(module, f"{module}.")
            tensors[f"model.layers.{family.config['num_hidden_layers']}.{module}{rest}"] = values
    return tensors


def save_drafts(path: Path, reference: Reference, begin: Callable[[list[int]], Step]) -> None:
    """Write what a head drafts after the longest start of the family's tokens that leaves nothing to rounding."""
    tokens = safetensors.numpy.load_file(reference.family.folder / "expected.safetensors")["tokens"].tolist()
    for length in range(len(tokens), 0, -1):
        text = tokens[:length]
        rows = [torch.from_numpy(reference.run(text)[0][-1])]
        with torch.inference_mode(), reference.noting_margins():
            step = begin(tokens[:length])
            for _ in range(DRAFTS):
                text.append(int(rows[-1].argmax()))
                rows.append(step(text))
        leads = [float(-row.topk(2).values.diff()) for row in rows]
        if min(leads + reference.router_margins) > MARGIN and all(token in ORDINARY_TOKENS for token in text):
            logits = torch.stack(rows[1:]).numpy()
            safetensors.numpy.save_file({"tokens": np.array(text, np.int32), "logits": logits}, path)
            return
    raise AssertionError(f"no prompt suits {path}")


def save_head_drafts(reference: Reference) -> None:
    head = head_of(reference.model).float().eval()
    head.config._attn_implementation = "eager"
    assert not head.load_state_dict(draw(reference.family), strict=False).unexpected_keys
    reference.watch_routers(head)
    decoder, layer = reference.model.get_decoder(), head.layers[0]
    states: list[torch.Tensor] = []

    def begin(prompt: list[int]) -> Step:
        # A head reads all the streams where there are several, and else the normalized state.
        has_streams = hasattr(layer, "hyper_connection_mixer")
        last = decoder.layers[-1] if has_streams else decoder.norm
        with last.register_forward_hook(lambda _, __, output: states.append(output)):
            decoder(torch.tensor([prompt]), use_cache=False)
        # The first token has no state before it. As in llama.cpp, it is given zeros.
        inputs = torch.nn.functional.pad(states[-1], (0, 0, 1, 0))

        def step(text: list[int]) -> torch.Tensor:
            nonlocal inputs
            last = layer.mtp_block if has_streams else layer.post_norm
            with last.register_forward_hook(lambda _, __, output: states.append(output)):
                positions = torch.arange(len(text))[None]
                output = head.forward_layer(
                    0, inputs, positions[None] if is_qwen35 else positions, None, torch.tensor([text])
                )
            inputs = torch.cat([inputs, states[-1][:, -1:]], dim=1)
            logits: torch.Tensor = head.shared_head(output[0, -1])
            return logits

        return step

    is_qwen35 = "mrope_section" in reference.family.config.get("rope_parameters", {})
    save_drafts(reference.family.folder.with_suffix(".head.safetensors"), reference, begin)


def make_assistant(family: Family = gemma4.ASSISTANT, target: Family = gemma4.FAMILIES[0]) -> None:
    config = family.published_config({})
    assistant: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)), dtype=torch.float32)
    own = {name: values for name, values in assistant.state_dict().items() if name != "lm_head.weight"}
    tensors = weights.draw(family, own, np.random.default_rng(family.seed))
    checkpoint.save_json(family.folder / "config.json", config)
    safetensors.torch.save_file(tensors, family.folder / "model.safetensors", {"format": "pt"})
    assistant.load_state_dict(tensors, strict=False)
    reference = Reference(target)
    decoder = reference.model.get_decoder()

    def begin(prompt: list[int]) -> Step:
        output = decoder(torch.tensor([prompt]), use_cache=False, return_shared_kv_states=True)
        state, cache = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        # The token that is drafted from counts towards the window, though it has no key yet.
        cache[gemma4.LOCAL] = [it[:, :, 1 - target.config["sliding_window"] :] for it in cache[gemma4.LOCAL]]

        def step(text: list[int]) -> torch.Tensor:
            nonlocal state
            inputs = torch.cat([decoder.embed_tokens(torch.tensor([text[-1:]])), state], dim=-1)
            output = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[len(prompt)]]), shared_kv_states=cache)
            state = output.last_hidden_state
            logits: torch.Tensor = output.logits[0, 0]
            return logits

        return step

    save_drafts(family.folder.with_suffix(".head.safetensors"), reference, begin)
