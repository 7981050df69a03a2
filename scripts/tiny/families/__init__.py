"""One model of each architecture, with its config and tensors spelled as its published checkpoints spell them."""

from . import gemma4, gptoss, lfm2, llama, qwen, qwen35

FAMILIES = {family.name: family for module in (llama, qwen, qwen35, gemma4, gptoss, lfm2) for family in module.FAMILIES}
