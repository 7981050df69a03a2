"""Time ganglion beside llama.cpp, taking turns: same GGUF file, prompts, threads and memory limit.

  compare.py granite1b-Q4_0 --memory 384
  compare.py smol1.7b-Q4_0 --prefill 512 --rounds 3
  compare.py smol1.7b-Q4_0 --llama-bench 'ik=/path/to/llama-bench -fa 1 -rtr 1'

Run `setup` first. Prints one line per run, then one JSON line with the medians. The ratio is to the fastest peer.
"""

import argparse
import json
import mmap
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PYTHON_MIB = 48  # added to the peer's limit, so that its interpreter does not count against it
TURN = {
    "smol": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "granite": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
}

Figures = dict[str, float]


class Failed(SystemExit):
    """A command ended with an error. Unless this is caught, so does the script."""


def execute(command: list[Any], folder: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, cwd=folder)
    if done.returncode:
        raise Failed(f"{shlex.join(words)}\nexit {done.returncode}: {done.stderr.strip()[-600:]}")
    return done.stdout


def result_of(command: list[Any], limit_mib: int | None, weights: Path) -> Any:
    cap = [HERE / "capped", limit_mib, "--cold", weights, "--"] if limit_mib else []
    return json.loads(execute(cap + command))


def llama_bench(command: str, gguf: Path, args: argparse.Namespace, prompt: int, reply: int) -> float:
    """The speed of a peer's `llama-bench`: for the reply if there is one, and otherwise for the prompt."""
    words = [*shlex.split(command), "-m", gguf, "-t", args.threads, "-r", 1, "-o", "json"]
    if not reply:
        words += ["-p", prompt, "-n", 0]
    elif args.prefill:
        sys.exit("--llama-bench times a prompt or a reply, and not one after the other")
    else:
        words += ["-p", 0, "-n", reply]
    return float(result_of(words, args.memory, gguf)[0]["avg_ts"])


def flash_gb_s(file: Path) -> float:
    """The rate of large direct reads, over the file's first 512 MiB."""
    buffer, start, total = mmap.mmap(-1, 8 << 20), time.perf_counter(), 0
    with open(os.open(file, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as source:
        while total < 512 << 20 and source.readinto(buffer) == len(buffer):
            total += len(buffer)
    return total / (time.perf_counter() - start) / 1e9


def prompts(args: argparse.Namespace) -> dict[str, str]:
    if args.prefill:  # English has about four characters a token
        text, length = args.text.read_text(), 4 * args.prefill
        return {args.text.stem: (text * (length // len(text) + 1))[:length]}
    turn = next((text for family, text in TURN.items() if args.model.startswith(family)), "{}")
    files = args.prompt or sorted((HERE / "prompts").glob("*.txt"))
    return {file.stem: turn.format(file.read_text()) for file in files}


def compare(args: argparse.Namespace, scratch: Path) -> Figures:
    gguf, pack, prompt = args.dir / f"{args.model}.gguf", args.dir / f"{args.model}.pack", scratch / "prompt.txt"
    if args.in_place:
        pack = gguf
    elif not pack.exists():
        pack = scratch / "model.pack"
        execute([args.ganglion, "pack", gguf, "-o", pack])
    count = args.n or (2 if args.prefill else 96)
    metric = "prefill_tok_s" if args.prefill and not args.n else "decode_tok_s"
    context = max(1024 if args.prefill else 512, 2 * ((args.prefill or 0) + (args.n or 0)))
    common = ["--prompt-file", prompt, "-n", count, "--ctx", context, "--threads", args.threads]
    peer = [args.dir / "venv/bin/python", HERE / "peer.py", "run", gguf, *common]
    peer += ["--no-repack"] if args.memory else ["--warm"]
    ours = [args.ganglion, "run", pack, *common, "--raw", "--temp", 0, "--ignore-eos", "--preload", "--json"]
    ours += ["--memory", f"{args.memory or 8192}MiB", *shlex.split(args.flags)]
    ours += [] if "--draft" in args.flags else ["--draft", "none"]

    runs: list[Figures] = []
    for name, text in list(prompts(args).items()) * args.rounds:
        prompt.write_text(text)
        theirs = result_of(peer, args.memory and args.memory + PYTHON_MIB, gguf)
        mine = result_of(ours, args.memory, pack)
        if mine["prompt_tokens"] != theirs["prompt_tokens"] or len(mine["tokens"]) != count:
            sys.exit(f"{name}: the two sides did not do the same work (prompt tokens or reply length differ)")
        run = {"llama.cpp": theirs[metric]}
        for label, command in (peer.split("=", 1) for peer in args.llama_bench):
            reply = count if metric == "decode_tok_s" else 0
            command = command.replace("{prompt}", shlex.quote(str(prompt))).replace("{memory}", str(args.memory))
            try:
                run[label] = llama_bench(command, gguf, args, len(mine["prompt_tokens"]), reply)
            except Failed as failure:
                print(f"{label} is left out: {failure}", file=sys.stderr)
        run |= {"ganglion": mine[metric], "ratio": mine[metric] / max(run.values())}
        if args.memory:
            read = mine["decode_flash_bytes"] / (count - 1)
            run |= {"mib_per_token": read / 2**20, "read_gb_s": read * mine["decode_tok_s"] / 1e9}
            run |= {"flash_gb_s": flash_gb_s(pack), "hit_rate": mine["cache_hit_rate"]}
        runs.append(run)
        print(f"{name:10}", *(f"{key} {value:.2f} " for key, value in run.items()), flush=True)
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: round(statistics.median(run[key] for run in runs if key in run), 2) for key in keys}


def measure(args: argparse.Namespace) -> Figures:
    """The medians for one case."""
    if not args.dir.is_dir():
        sys.exit(f"{args.dir} is missing: run {HERE / 'setup'} first")
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        return compare(args, Path(folder))


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("model", help="NAME of NAME.gguf in --dir. A NAME.pack beside it is used as it is")
    flags.add_argument("--ganglion", type=Path, default=ROOT / "target/release/ganglion")
    flags.add_argument("--flags", default="", help="more flags for `ganglion run`, as --flags='--draft ...'")
    another = "another peer: its name, then a command that works like llama-bench and may use {prompt} and {memory}"
    flags.add_argument("--llama-bench", action="append", default=[], metavar="NAME=COMMAND", help=another)
    flags.add_argument("--memory", type=int, metavar="MIB", help="start cold, under this kernel limit")
    flags.add_argument("--prefill", type=int, metavar="TOKENS", help="time a prompt of about this length instead")
    default_text = ROOT / "crates/ganglion_cli/src/commands/bench/prompt.txt"
    flags.add_argument("--text", type=Path, default=default_text, help="cut or repeated to make that prompt")
    flags.add_argument("--prompt", type=Path, action="append", help="default: the four in prompts/")
    flags.add_argument("-n", type=int, help="tokens to generate (96); with --prefill, time these after that prompt")
    flags.add_argument("--in-place", action="store_true", help="run the GGUF file itself, and make no pack")
    flags.add_argument("--rounds", type=int, default=1)
    flags.add_argument("--threads", type=int, default=2)
    flags.add_argument("--dir", type=Path, default=Path.home() / ".cache/ganglion-bench")
    return flags


if __name__ == "__main__":
    print(json.dumps(measure(parser(__doc__).parse_args())))
