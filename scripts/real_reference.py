"""Write assets/reference/: how `transformers`, in float32, prompts two real models and what they answer."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).resolve().parents[1] / "assets" / "reference"
MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
GREEDY_TOKENS = 32

# Without a system message, Granite's template writes one with today's date in it.
SYSTEM = {"role": "system", "content": "You are a concise assistant."}
CONVERSATIONS = [
    [SYSTEM, {"role": "user", "content": "Why does the sea have tides?"}],
    [SYSTEM, {"role": "user", "content": "My note says “東京 🚄 京都, 14170 yen, 2025-03-09”. What is it about?"}],
    [
        SYSTEM,
        {"role": "user", "content": "Name a language for systems programming."},
        {"role": "assistant", "content": "Rust."},
        {"role": "user", "content": "Finish this function in it:\n\nfn is_even(n: u32) -> bool {\n    "},
    ],
]


def answer(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, object]:
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")
    output = model.generate(
        **prompt, do_sample=False, max_new_tokens=GREEDY_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt_tokens = prompt.input_ids[0].tolist()
    tokens = output.sequences[0, len(prompt_tokens) :].tolist()
    best, second = torch.cat(output.logits).topk(2).values.T
    return {
        "messages": messages,
        "text": text,
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "reply": tokenizer.decode(tokens, skip_special_tokens=True),
        "least_margin": round(float((best - second).min()), 3),
    }


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, repository in MODELS.items():
        tokenizer = AutoTokenizer.from_pretrained(repository)
        model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        cases = [answer(model, tokenizer, messages) for messages in CONVERSATIONS]
        content = json.dumps({"model": repository, "cases": cases}, indent=1, ensure_ascii=False)
        (FOLDER / f"{name}.json").write_text(content + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
