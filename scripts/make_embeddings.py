"""Write assets/tiny-embedding/, and the embeddings that `transformers` gives with it and with other models."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tiny import ASSETS, Floats, vocabulary
from tokenizers import Tokenizer, processors
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

FOLDER = ASSETS / "tiny-embedding"
TINY_MODELS = ["tiny-llama", "tiny-granite", "families/qwen35", "families/gemma4"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Ale",
    "The old mill burned down in the year of the long frost.",
    "The old mill burned down, and the miller's daughter left for the coast with a borrowed mule. 東京 🍺",
    "Nobody who went into the mine after dark has ever come back, so the guild has bricked it up. " * 3,
]


def save_embedding_model() -> None:
    """As Qwen3-Embedding-8B is laid out: no output matrix, though it is not tied, and a token after each text."""
    end = vocabulary.CONTROL_TOKENS[0]
    with TemporaryDirectory() as scratch:
        model = AutoModel.from_pretrained(ASSETS / "families/qwen3", tie_word_embeddings=False)
        model.save_pretrained(scratch)
        tokenizer = Tokenizer.from_file(str(ASSETS / "tiny-llama/tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, 0)])
        tokenizer.save(f"{scratch}/tokenizer.json")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(settings))
        modules = [Transformer(scratch), Pooling(model.config.hidden_size, "lasttoken"), Normalize()]
        shutil.rmtree(FOLDER, ignore_errors=True)
        SentenceTransformer(modules=modules).save(str(FOLDER), create_model_card=False)


def pooled(model_name: str | Path, tokenizer_name: str | Path) -> dict[str, Floats]:
    """Each text's embedding by each pooling, in float32."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    with torch.inference_mode():
        outputs = [model(tokenizer(text, return_tensors="pt").input_ids, output_hidden_states=True) for text in TEXTS]
    states = [output.hidden_states[-1][0] for output in outputs]
    vectors = {"last": [state[-1] for state in states], "mean": [state.mean(0) for state in states]}
    return {name: torch.nn.functional.normalize(torch.stack(rows)).numpy() for name, rows in vectors.items()}


def main() -> None:
    save_embedding_model()
    own = SentenceTransformer(str(FOLDER), model_kwargs={"dtype": torch.float32})
    expected = {"tiny-embedding.own": np.asarray(own.encode(TEXTS, batch_size=1))}
    sources: dict[str, tuple[str | Path, str | Path]] = {REAL_MODEL: (REAL_MODEL, REAL_MODEL)}
    sources |= {name: (ASSETS / name, ASSETS / "tiny-llama") for name in TINY_MODELS}
    for name, source in sources.items():
        expected |= {f"{name}.{pooling}": vectors for pooling, vectors in pooled(*source).items()}
    save_file(expected, ASSETS / "reference/embeddings.safetensors", {"texts": json.dumps(TEXTS)})


if __name__ == "__main__":
    main()
