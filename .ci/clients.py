"""Check the Responses, Messages and Embeddings APIs of `ganglion serve`, through the clients that people use.

usage: clients.py GANGLION CAPPED

A client is given only its address and key. Requests ask for temperature 0, so that a run can be repeated.
"""

import asyncio
import base64
import json
import math
import os
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import anthropic
import jsonschema
import openai
import pydantic
import pydantic_ai
from openai.types import CreateEmbeddingResponse, ErrorObject
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from server import GRANITE, SCHEMAS, WEATHER, Json, require, serving, user

KEY = "sesame"
CAPITAL = "What is the capital of France? Answer in one word."
OSLO = "What is the weather in Oslo right now?"
FORECAST = '{"celsius": 17, "sky": "clear"}'
GOBLIN = "Invent a goblin, in JSON."
TOOL: Any = WEATHER["function"]

adapter: Any = cache(pydantic.TypeAdapter)


def parse(kind: Any, text: str) -> Any:
    """JSON as one of the clients' types, which are made from the specifications. Nothing is coerced or passed over."""
    value = json.loads(text)
    # OpenAI sends the first without a type for it, and earlier clients require the second.
    value.get("response", value).pop("store", None)
    if value.get("type") == "response.function_call_arguments.done":
        value.pop("name", None)
    return adapter(kind).validate_json(json.dumps(value), strict=True, extra="forbid")


def parse_events(kind: Any, text: str) -> list[Any]:
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if not line.startswith(":"))
        if fields and fields["event"] != "ping":
            events.append(parse(kind, fields["data"]))
            require(events[-1].type == fields["event"], f"an event has two names: {block}")
    return events


def raw(resource: Any, method: str = "create", **fields: Any) -> str:
    """An answer as it was sent, before the client has made allowances for it."""
    with getattr(resource.with_streaming_response, method)(model="any", **fields) as answer:
        return str(answer.read().decode())


def refusal(kind: type[Exception], call: Callable[[], object]) -> Any:
    """The JSON of the error, which the client must raise as `kind`."""
    try:
        call()
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        require(isinstance(error, kind), f"expected {kind.__name__}: {error!r}")
        return error.response.json()
    require(False, f"expected {kind.__name__}, and got an answer")


def check_responses(client: Any) -> None:
    def ask(**fields: Any) -> Any:
        return parse(Response, raw(client.responses, temperature=0, **fields))

    def stream(**fields: Any) -> Any:
        events = parse_events(ResponseStreamEvent, raw(client.responses, temperature=0, stream=True, **fields))
        require([it.sequence_number for it in events] == list(range(len(events))), f"misnumbered events: {events}")
        final = events[-1].response
        items = [it.item for it in events if it.type == "response.output_item.done"]
        whole = "".join(it.arguments for it in items if it.type == "function_call") or final.output_text
        deltas = "".join(it.delta for it in events if it.type.endswith(".delta"))
        require(items == final.output and deltas == whole, f"the events do not add up: {events}")
        # The client's own helper fails on an event that is out of order.
        with client.responses.stream(model="any", temperature=0, **fields) as helper:
            require(helper.get_final_response().output_text == final.output_text, "the helper reads another text")
        return final

    tools = [{"type": "function", "strict": False, **TOOL}]
    for send in (ask, stream):
        answer = send(input=CAPITAL)
        require("Paris" in answer.output_text and answer.status == "completed", f"a poor answer: {answer}")
        called = send(input=OSLO, tools=tools)
        call = called.output[-1]
        require((call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"}), f"a poor call: {call}")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    resent = ask(input=[*user(OSLO), *called.output, result], tools=tools)
    require("17" in resent.output_text, f"the tool's result was not used: {resent}")
    stored = ask(input=[result], tools=tools, previous_response_id=called.id)
    same = (stored.output_text, stored.usage.input_tokens) == (resent.output_text, resent.usage.input_tokens)
    require(same, f"the stored history is not the one that was sent: {stored}")

    shaped = ask(input=GOBLIN, text={"format": {"type": "json_schema", "name": "goblin", "schema": SCHEMAS[0]}})
    jsonschema.validate(json.loads(shaped.output_text), SCHEMAS[0])
    cut = ask(input="Tell a long story.", max_output_tokens=16)
    require((cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens"), f"not cut: {cut}")

    for kind, request, param in [
        (openai.AuthenticationError, lambda: client.copy(api_key="wrong").responses.create(input="Hi"), None),
        (openai.BadRequestError, lambda: ask(input="Hi", previous_response_id="resp_0"), "previous_response_id"),
        (openai.BadRequestError, lambda: ask(input=7), "input"),
    ]:
        error = parse(ErrorObject, json.dumps(refusal(kind, request)["error"]))
        require(error.param == param, f"the error is not about {param}: {error}")


def check_embeddings(client: Any) -> None:
    texts = ["The cat sat on the mat.", "Interest rates rose in March."]

    def embed(**fields: Any) -> list[list[float]]:
        answer = parse(CreateEmbeddingResponse, raw(client.embeddings, encoding_format="float", **fields))
        require([it.index for it in answer.data] == list(range(len(answer.data))), "misnumbered embeddings")
        return [it.embedding for it in answer.data]

    def as_bytes(vectors: list[list[float]]) -> list[bytes]:
        return [struct.pack(f"<{len(vector)}f", *vector) for vector in vectors]

    floats = embed(input=texts)
    require([len(it) for it in floats] == [1024, 1024] and floats[0] != floats[1], "not a hidden state for each text")
    require(embed(input=texts[1]) == floats[1:], "a batch changed an embedding")
    encoded = json.loads(raw(client.embeddings, input=texts, encoding_format="base64"))["data"]
    require([base64.b64decode(it["embedding"]) for it in encoded] == as_bytes(floats), "Base64 has other numbers")
    default = [it.embedding for it in client.embeddings.create(model="any", input=texts).data]
    require(as_bytes(default) == as_bytes(floats), "the client's default has other numbers")

    [short], head = embed(input=texts[0], dimensions=64), floats[0][:64]
    require(math.dist(short, [it / math.hypot(*head) for it in head]) < 1e-5, "not the first 64, at unit length")
    error = refusal(openai.BadRequestError, lambda: embed(input=texts, dimensions=1025))["error"]
    require(parse(ErrorObject, json.dumps(error)).param == "dimensions", f"a poor error: {error}")


def check_messages(client: Any) -> None:
    # The client has no parameter for the temperature.
    options: Json = {"max_tokens": 96, "extra_body": {"temperature": 0}}

    def ask(**fields: Any) -> Any:
        return parse(anthropic.types.Message, raw(client.messages, **options | fields))

    def stream(**fields: Any) -> Any:
        text = raw(client.messages, stream=True, **options | fields)
        names = [it.type for it in parse_events(anthropic.types.RawMessageStreamEvent, text)]
        ends = ["message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop"]
        require(names[:2] + names[-3:] == ends, f"the events are out of order: {names}")
        with client.messages.stream(model="any", **options | fields) as helper:
            return helper.get_final_message()

    def require_counted(answer: Any, **fields: Any) -> None:
        counted = parse(anthropic.types.MessageTokensCount, raw(client.messages, "count_tokens", **fields))
        # Anthropic's `input_tokens` leaves out those of the cache.
        usage = answer.usage
        used = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        require(counted.input_tokens == used, f"{counted} were counted, and {usage} used")

    tools = [{"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}]
    for send in (ask, stream):
        answer = send(messages=user(CAPITAL), system="Be brief.")
        require("Paris" in answer.content[0].text and answer.stop_reason == "end_turn", f"a poor answer: {answer}")
        require_counted(answer, messages=user(CAPITAL), system="Be brief.")
        called = send(messages=user(OSLO), tools=tools)
        call = called.content[-1]
        asked = (called.stop_reason, call.name, call.input)
        require(asked == ("tool_use", "get_weather", {"city": "Oslo"}), f"a poor call: {called}")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    history = [*user(OSLO), {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    answer = ask(messages=history, tools=tools)
    require("17" in answer.content[0].text, f"the tool's result was not used: {answer}")
    require_counted(answer, messages=history, tools=tools)

    shaped = ask(messages=user(GOBLIN), output_config={"format": {"type": "json_schema", "schema": SCHEMAS[0]}})
    jsonschema.validate(json.loads(shaped.content[0].text), SCHEMAS[0])
    cut = ask(messages=user("Tell a long story."), max_tokens=4)
    require((cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 4), f"not cut: {cut}")

    stranger = client.copy(api_key="wrong").messages
    for kind, request, name in [
        (anthropic.AuthenticationError, lambda: raw(stranger, messages=user("Hi"), **options), "authentication_error"),
        (anthropic.BadRequestError, lambda: ask(messages=7), "invalid_request_error"),
    ]:
        error = parse(anthropic.types.ErrorResponse, json.dumps(refusal(kind, request))).error
        require(error.type == name, f"expected {name}: {error}")


async def check_agent(model: pydantic_ai.models.Model) -> None:
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return FORECAST

    # With a later version of Anthropic's API, it sends no temperature.
    settings = pydantic_ai.ModelSettings(temperature=0, extra_headers={"anthropic-version": "2023-06-01"})
    answer = (await pydantic_ai.Agent(model, model_settings=settings).run(CAPITAL)).output
    require("Paris" in answer, f"a poor answer through {type(model).__name__}: {answer}")
    agent = pydantic_ai.Agent(model, model_settings=settings, tools=[get_weather])
    answer = (await agent.run(OSLO)).output
    require(cities == ["Oslo"] and "17" in answer, f"a poor round through {type(model).__name__}: {cities}, {answer}")
    async with agent.run_stream(OSLO) as stream:
        streamed = "".join([text async for text in stream.stream_text(delta=True)])
    require((cities, streamed) == (["Oslo"] * 2, answer), f"the stream says something else: {cities}, {streamed}")


if __name__ == "__main__":
    binary, limit = sys.argv[1:]
    # Nothing goes through a proxy, or to anyone but the server.
    os.environ.update(no_proxy="127.0.0.1", PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
    with serving(binary, limit, GRANITE, 1280) as granite:
        root = granite.url.removesuffix("/v1")
        check_responses(openai.OpenAI(base_url=granite.url, api_key=KEY))
        check_embeddings(openai.OpenAI(base_url=granite.url, api_key=KEY))
        print(f"openai {openai.__version__}, responses and embeddings: passed", flush=True)
        check_messages(anthropic.Anthropic(base_url=root, api_key=KEY))
        print(f"anthropic {anthropic.__version__}, messages: passed", flush=True)
        for agent_model in (
            OpenAIResponsesModel("any", provider=OpenAIProvider(base_url=granite.url, api_key=KEY)),
            OpenAIChatModel("any", provider=OpenAIProvider(base_url=granite.url, api_key=KEY)),
            AnthropicModel("any", provider=AnthropicProvider(base_url=root, api_key=KEY)),
        ):
            asyncio.run(check_agent(agent_model))
        print(f"pydantic-ai {pydantic_ai.__version__}, on responses, chats and messages: passed", flush=True)
