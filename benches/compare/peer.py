"""Run llama.cpp on a GGUF file and print one JSON line. `peer.py COMMAND -h` lists the flags."""

import argparse
import ctypes
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import llama_cpp as lc  # noqa: E402
import numpy as np  # noqa: E402
from llama_cpp._logger import set_verbose  # noqa: E402
from numpy.typing import NDArray  # noqa: E402


class Peer:
    def __init__(self, args: argparse.Namespace, batch: int, observer: object = None) -> None:
        """`observer` is a `ggml_backend_sched_eval_callback`, which sees each tensor as it is computed."""
        model_params = lc.llama_model_default_params()
        model_params.use_extra_bufts = not args.no_repack
        model = lc.llama_model_load_from_file(args.model.encode(), model_params)
        if not model:
            raise SystemExit(f"llama.cpp cannot load {args.model}")
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = args.ctx, args.ctx, batch
        params.n_threads = params.n_threads_batch = args.threads
        if observer:
            params.cb_eval = observer
        self.context = lc.llama_init_from_model(model, params)
        self.vocab = lc.llama_model_get_vocab(model)
        self.batch = lc.llama_batch_init(args.ctx, 0, 1)
        self.position = 0

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        ids = (lc.llama_token * (len(data) + 2))()
        return list(ids[: lc.llama_tokenize(self.vocab, data, len(data), ids, len(ids), True, True)])

    def text(self, ids: Sequence[int]) -> str:
        piece = ctypes.create_string_buffer(256)
        sizes = (lc.llama_token_to_piece(self.vocab, i, piece, len(piece), 0, True) for i in ids)
        return b"".join(piece.raw[:size] for size in sizes).decode(errors="replace")

    def feed(self, ids: Sequence[int], outputs: int = 1) -> NDArray[np.float32]:
        """Append `ids` to the context; return the logits of the last `outputs` of them."""
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i] = token, self.position + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = i >= len(ids) - outputs
        if lc.llama_decode(self.context, batch):
            raise SystemExit("llama_decode failed: is --ctx large enough?")
        self.position += len(ids)
        return np.ctypeslib.as_array(lc.llama_get_logits(self.context), (outputs, lc.llama_vocab_n_tokens(self.vocab)))

    def clear(self) -> None:
        lc.llama_memory_clear(lc.llama_get_memory(self.context), False)
        self.position = 0


def run(args: argparse.Namespace) -> dict[str, object]:
    """Greedy continuation of a raw prompt, past any end token."""
    peer = Peer(args, args.batch)
    prompt = peer.tokenize(Path(args.prompt_file).read_text())
    if args.warm:
        peer.feed(prompt[:64])
        peer.clear()
    start = time.perf_counter()
    tokens = [int(peer.feed(prompt).argmax())]
    prefilled = time.perf_counter()
    while len(tokens) < args.n:
        tokens.append(int(peer.feed(tokens[-1:]).argmax()))
    return {
        "prefill_tok_s": round(len(prompt) / (prefilled - start), 2),
        "decode_tok_s": round((len(tokens) - 1) / (time.perf_counter() - prefilled), 2),
        "text": peer.text(tokens),
        "prompt_tokens": prompt,
        "tokens": tokens,
    }


def perplexity(args: argparse.Namespace) -> dict[str, object]:
    """Independent chunks of --ctx tokens; the tokens after each chunk's middle are scored."""
    peer = Peer(args, args.ctx)
    ids, half, losses = peer.tokenize(Path(args.text).read_text()), args.ctx // 2, []
    for start in range(0, args.chunks * args.ctx, args.ctx):
        chunk = ids[start : start + args.ctx]
        peer.clear()
        logits = peer.feed(chunk, half)[:-1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(half - 1), chunk[half + 1 :]])
    return {"perplexity": round(float(np.exp(np.mean(losses))), 4)}


def quantize(args: argparse.Namespace) -> dict[str, object]:
    params = lc.llama_model_quantize_default_params()
    params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{args.type}")
    partial = Path(args.target + ".partial")
    if lc.llama_model_quantize(args.model.encode(), bytes(partial), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp cannot quantize {args.model} to {args.type}")
    return {"bytes": partial.rename(args.target).stat().st_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    sub = {f: commands.add_parser(f.__name__, help=f.__doc__) for f in (run, perplexity, quantize)}
    for function, command in sub.items():
        command.set_defaults(function=function)
        command.add_argument("model")
    for command in (sub[run], sub[perplexity]):
        command.add_argument("--ctx", type=int, default=512)
        command.add_argument("--threads", type=int, default=2)
        command.add_argument("--no-repack", action="store_true", help="keep weights mapped: needed under a cap")
    sub[run].add_argument("--prompt-file", required=True)
    sub[run].add_argument("-n", type=int, default=128)
    sub[run].add_argument("--batch", type=int, default=512)
    sub[run].add_argument("--warm", action="store_true", help="touch the weights before timing")
    sub[perplexity].add_argument("--text", required=True)
    sub[perplexity].add_argument("--chunks", type=int, default=8)
    sub[quantize].add_argument("target")
    sub[quantize].add_argument("type", help="Q4_0, Q4_K_M, Q8_0, IQ4_XS, ...")
    args = parser.parse_args()
    set_verbose(False)
    lc.llama_backend_init()
    print(json.dumps(args.function(args)))


if __name__ == "__main__":
    main()
