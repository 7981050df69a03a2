"""A tokenizer of any size."""

import string
from itertools import product

import gguf
import numpy as np

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def words(vocabulary: int) -> range:
    """The tokens between the single bytes and the control tokens."""
    return range(256, vocabulary - 276)


def add_tokenizer(file: gguf.GGUFWriter, vocabulary: int) -> None:
    """Byte-level BPE. Its words are all runs of two and of three letters, and some of those of four."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    single_bytes = [chr(point) for point in (*printable, *range(256, 512 - len(printable)))]
    letters, tokens = string.ascii_lowercase, words(vocabulary)
    pairs = list(product("Ġ" + letters, letters))
    merges = pairs + [(a + b, c) for (a, b), c in product(pairs, letters)]
    fours = [(a + b, c + d) for (a, b), c, d in product(pairs, letters, letters)]
    merges = (merges + [fours[i] for i in np.random.default_rng(0).permutation(len(fours))])[: len(tokens)]
    padding = [f"[PAD{token}]" for token in range(tokens.stop + len(CONTROL), vocabulary)]
    kinds = gguf.TokenType
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("qwen35")
    file.add_token_list(single_bytes + ["".join(merge) for merge in merges] + CONTROL + padding)
    file.add_token_types([kinds.NORMAL] * tokens.stop + [kinds.CONTROL] * len(CONTROL) + [kinds.UNUSED] * len(padding))
    file.add_token_merges([" ".join(merge) for merge in merges])
    file.add_bos_token_id(tokens.stop)
    file.add_eos_token_id(tokens.stop + 2)
    file.add_add_bos_token(False)
    file.add_chat_template(TEMPLATE)
