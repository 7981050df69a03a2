"""One model of each architecture, with its config and tensors spelled as its published checkpoints spell them."""

from . import deepseek, gemma3, gemma4, gptoss, lfm2, llama, mamba, qwen, qwen4, qwen35, smallthinker

MODULES = (llama, qwen, qwen35, qwen4, gemma3, gemma4, gptoss, lfm2, deepseek, mamba, smallthinker)
FAMILIES = {family.name: family for module in MODULES for family in module.FAMILIES}
