"""Check `ganglion serve` on real models, through OpenAI's own client and under a kernel memory limit.

usage: server.py GANGLION CAPPED
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import urllib.request
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import openai

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["tides", "bread", "comets", "bees", "glaciers", "chess", "rust", "thunder"]
Json = dict[str, Any]


def closed(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NAME = {"type": "string", "minLength": 1, "maxLength": 24}
SCHEMAS = [
    closed(name=NAME, level={"type": "integer", "minimum": 1, "maximum": 60}, hostile={"type": "boolean"}),
    closed(mood={"enum": ["calm", "angry", "très content"]}, say={"type": "string", "maxLength": 40}),
    closed(loot={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2})
    | {"$defs": {"item": closed(item=NAME, count={"type": "integer", "minimum": 0, "maximum": 9})}},
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, owner={"anyOf": [NAME, {"type": "null"}]}),
]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": closed(city={"type": "string"}),
    },
}


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"server: {message}")


def user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def as_schema(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}


@dataclass
class Server:
    url: str
    client: openai.OpenAI

    def ask(self, messages: list[Json], **fields: Any) -> Any:
        create: Any = self.client.chat.completions.create
        return create(**{"model": "any", "messages": messages, "temperature": 0} | fields)

    def say(self, messages: list[Json], **fields: Any) -> str:
        return str(self.ask(messages, **fields).choices[0].message.content)

    def stream(self, messages: list[Json], most_chunks: int | None = None, **fields: Any) -> str:
        """The text of a stream, which is abandoned after `most_chunks`."""
        text = ""
        with self.ask(messages, stream=True, **fields) as chunks:
            for count, chunk in enumerate(chunks):
                text += chunk.choices[0].delta.content or ""
                if count == most_chunks:
                    break
        return text

    def require_idle(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(100):
            with direct.open(self.url.removesuffix("v1") + "health") as health:
                if json.load(health)["queued"] == 0:
                    return
            time.sleep(0.05)
        require(False, "an abandoned reply is still running")


def base_url_of(process: subprocess.Popen[str]) -> str:
    """Wait for a server to say where it listens."""
    assert process.stderr is not None
    said = ""
    while not (url := re.search(r"http://\S+/v1", said)):
        line = process.stderr.readline()
        require(line, f"it did not start: {said}")
        said += line
    return url[0]


@contextmanager
def serving(ganglion: str, capped: str, model: str, mib: int, *flags: str) -> Iterator[Server]:
    """A server that must keep within `mib`."""
    command = [capped, str(mib), "--", ganglion, "serve", model, "--port", "0", "--memory", f"{mib}MiB", *flags]
    with subprocess.Popen([*command, "--api-key", "sesame"], stderr=subprocess.PIPE, text=True) as limiter:
        assert limiter.stderr is not None
        url = base_url_of(limiter)
        pid = int(Path(f"/proc/{limiter.pid}/task/{limiter.pid}/children").read_text())
        try:
            # The client checks each answer against its types, which are made from OpenAI's specification.
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=url, api_key="sesame", max_retries=0, http_client=direct, _strict_response_validation=True
            )
            yield Server(url, client)
            peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
        finally:
            os.kill(pid, signal.SIGTERM)
        print(f"{model}: {peak:.1f} of {mib} MiB at the peak; {limiter.stderr.readlines()[-1].strip()}", flush=True)
        require(peak <= mib, "the peak is over the budget")


def check_chat(server: Server) -> None:
    require([model.id for model in server.client.models.list()] == [GRANITE], "the model is not listed")
    question = user("What is the capital of France? Answer in one word.")
    answer = server.ask(question, max_tokens=32, logprobs=True, top_logprobs=3).choices[0]
    require("Paris" in answer.message.content and answer.finish_reason == "stop", f"a poor answer: {answer}")
    require("".join(it.token for it in answer.logprobs.content) == answer.message.content, "logprobs miss tokens")
    require(server.stream(question, max_tokens=32) == answer.message.content, "the stream says something else")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        text = server.client.completions.create(model="any", prompt="One, two, three,", temperature=0, logprobs=2)
    require("four" in text.choices[0].text, f"a poor continuation: {text}")

    reply = server.say(user("Invent a goblin, in JSON."), response_format=as_schema(SCHEMAS[0]))
    jsonschema.validate(json.loads(reply), SCHEMAS[0])

    require(server.stream(user("Tell a long story."), 5, extra_body={"ignore_eos": True}), "no text before the cancel")
    server.require_idle()

    def explain(seed: int) -> str:
        return server.say(user(f"Explain {TOPICS[seed]}."), max_tokens=32, temperature=0.8, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(explain, range(8)))
    require(together == [explain(seed) for seed in range(8)], "a batch changed a reply")
    print("chat, a stream, a schema, a cancelled stream and eight requests at once: passed", flush=True)


def check_tools(server: Server) -> None:
    question = user("What is the weather in Oslo right now?")
    for choice in ("auto", {"type": "function", "function": {"name": "get_weather"}}):
        answer = server.ask(question, tools=[WEATHER], tool_choice=choice, max_tokens=96).choices[0]
        require(answer.finish_reason == "tool_calls", f"no call with {choice}: {answer}")
        call = answer.message.tool_calls[0]
        asked = (call.function.name, json.loads(call.function.arguments))
        require(asked == ("get_weather", {"city": "Oslo"}), f"a poor call: {call}")
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}
    reply = server.say([*question, answer.message.model_dump(), result], tools=[WEATHER], max_tokens=64)
    require("17" in reply, f"the tool's result was not used: {reply}")
    print(f"a tool call: {asked}, then {reply!r}", flush=True)


def check_reuse(server: Server) -> None:
    rows = " ".join(f"Crate {row} holds notes on {TOPICS[row % 8]}." for row in range(190))
    first = user(f"{rows} What is in crate 3?")
    one = server.ask(first, max_tokens=24)
    # Another client comes between the turns.
    server.say(user("Hello"), max_tokens=4)
    said = {"role": "assistant", "content": one.choices[0].message.content}
    two = server.ask([*first, said, *user("And in crate 4?")], max_tokens=8).usage
    cached = two.prompt_tokens_details.cached_tokens
    print(f"the second turn: {cached} of {two.prompt_tokens} tokens cached, after {one.usage.total_tokens}", flush=True)
    # A reply's last token is never computed.
    require(one.usage.total_tokens >= 2000 and cached >= one.usage.total_tokens - 1, "old tokens were computed")


def check_load(server: Server) -> None:
    prompts = [user(f"Explain {topic} at length.") for topic in TOPICS]
    expected = [server.say(prompt, max_tokens=24) for prompt in prompts]

    def request(number: int) -> str:
        topic, abandons = number % 8, number % 10 == 0
        try:
            if abandons:
                text = server.stream(prompts[topic], 5, max_tokens=1000, extra_body={"ignore_eos": True})
                return "abandoned" if text and expected[topic].startswith(text) else "wrong"
            text = (server.stream if number % 2 else server.say)(prompts[topic], max_tokens=24)
            return "answered" if text == expected[topic] else "wrong"
        except openai.RateLimitError:
            time.sleep(random.Random(number).uniform(0.5, 1.5))
            return "429"

    started = time.monotonic()
    with ThreadPoolExecutor(32) as pool:
        outcomes = Counter(pool.map(request, range(200)))
    print(f"200 requests from 32 clients, in {time.monotonic() - started:.0f} s: {dict(outcomes)}", flush=True)
    require(outcomes.keys() == {"answered", "abandoned", "429"}, "an outcome is wrong or missing")
    server.require_idle()


def check_schemas(server: Server) -> None:
    def reply(seed: int) -> str:
        schema = SCHEMAS[seed % len(SCHEMAS)]
        sampling = {"seed": seed, "temperature": 1, "top_p": 0.9, "extra_body": {"top_k": [0, 5, 40][seed % 3]}}
        text = server.say(user("Describe a goblin, in JSON."), response_format=as_schema(schema), **sampling)
        jsonschema.validate(json.loads(text), schema)
        return text

    with ThreadPoolExecutor(16) as pool:
        different = len(set(pool.map(reply, range(200))))
    print(f"200 seeded replies fit their schemas, and {different} of them are different", flush=True)
    require(different > 150, "the seeds make too little difference")


if __name__ == "__main__":
    binary, limit = sys.argv[1:]
    # The queue is shorter than the number of clients, so that some are refused.
    with serving(binary, limit, GRANITE, 512, "--max-queue", "28") as granite:
        for check in (check_chat, check_tools, check_reuse, check_load):
            check(granite)
    with serving(binary, limit, SMOL, 256) as smol:
        check_schemas(smol)
