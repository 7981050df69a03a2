"""Check the chat page of `ganglion serve` in Chromium.

usage: page.py GANGLION [SCREENSHOT.png]

It needs chromium on the PATH, and the packages in report-requirements.txt and server-requirements.txt.
"""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai
from playwright.sync_api import Page, expect, sync_playwright
from report import CHROMIUM_FLAGS
from server import SMOL, Json, Server, base_url_of, user

KEY = "sesame"
TOKENS_PER_SECOND = 25
COMPLETIONS = "**/v1/chat/completions"
MARKUP = '</textarea><img src=x onerror="alert(1)">\n  <script>alert(2)</script> &amp; <b>é</b>'


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"page: {message}")


@contextmanager
def serving(ganglion: str) -> Iterator[Server]:
    flags = ["--port", "0", "--memory", "256MiB", "--api-key", KEY, "--speed-limit", str(TOKENS_PER_SECOND)]
    with subprocess.Popen([ganglion, "serve", SMOL, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = base_url_of(process)
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield Server(url, openai.OpenAI(base_url=url, api_key=KEY, http_client=direct))
        finally:
            process.terminate()


def send(page: Page, text: str, **fields: Any) -> Json:
    """Sends `text` to the real server with `fields` added, and returns the request."""
    page.route(COMPLETIONS, lambda it: it.continue_(post_data=(it.request.post_data_json or {}) | fields), times=1)
    page.fill("#message", text)
    with page.expect_response(COMPLETIONS) as response:
        page.press("#message", "Enter")
    return dict(response.value.request.post_data_json or {})


def check_key(page: Page) -> None:
    for reason, key in ("needs its API key", "wrong"), ("was refused", KEY):
        page.get_by_label(reason).fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text(SMOL)
    expect(page.locator("#key")).to_be_hidden()
    require(page.evaluate("localStorage.length + sessionStorage.length") == 0, "something was stored")


def check_chat(page: Page, server: Server) -> None:
    reply, question = page.locator(".assistant .text").last, "Why is the sky blue?"
    expected = server.say(user(question), max_tokens=20)
    send(page, question, temperature=0, max_tokens=20)
    expect(page.locator("#send")).to_be_visible()
    require(reply.text_content() == expected, f"the page says {reply.text_content()!r}, and the API {expected!r}")
    speed = float(page.inner_text("#speed").removesuffix(" tokens/s"))
    require(1 < speed < 2 * TOKENS_PER_SECOND, f"{speed} tokens/s, under a limit of {TOKENS_PER_SECOND}")

    turns = send(page, "And at sunset?", temperature=0, max_tokens=20)["messages"]
    require([it["content"] for it in turns] == [question, expected, "And at sunset?"], f"the history is {turns}")
    expect(page.locator("#send")).to_be_visible()
    weights = server.client.get("stats", cast_to=Json)["weights"]
    figures = {
        "first-token": r"in \d+\.\d+ s",
        "prompt": r"^[1-9]\d* of \d+ tokens",
        "cached": r"^[1-9]\d\.\d%",
        "resident": r"^[1-9]\d* MiB",
        "budget": "256 MiB",
        "hit-rate": r"^\d+\.\d%" if weights["hit_rate"] is not None else "–",
        "flash": r"^\d+ MiB",
    }
    for name, pattern in figures.items():
        expect(page.locator(f"#{name}")).to_have_text(re.compile(pattern))


def check_stop(page: Page, server: Server) -> None:
    page.click("#new")
    require(len(send(page, "Tell a story.", ignore_eos=True)["messages"]) == 1, "the new chat has a history")
    # This reply would take minutes, so its text can only have been streamed.
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.click("#stop")
    expect(page.locator(".assistant .note")).to_have_text("Stopped.")
    server.require_idle()


def check_markup(page: Page) -> None:
    def answer(body: str, status: int = 200) -> None:
        page.click("#new")
        page.route(COMPLETIONS, lambda it: it.fulfill(status=status, body=body), times=1)
        page.fill("#message", MARKUP)
        with page.expect_response(COMPLETIONS):
            page.click("#send")
        expect(page.locator("#send")).to_be_visible()
        require(page.locator("img, b, main script").count() == 0, "text became markup")

    deltas = [{"reasoning_content": MARKUP}, {"content": MARKUP}]
    reply = "".join(f"data: {json.dumps({'choices': [{'delta': it}]})}\n\n" for it in deltas)
    answer(f": waiting\n\n{reply}data: [DONE]\n\n")
    expect(page.locator(".thinking")).to_be_hidden()
    page.get_by_text("Thinking").click()
    # The inner text is what is drawn, so this checks the whitespace too.
    drawn = page.locator(".text, .thinking, #error").all_inner_texts()
    require(drawn == [MARKUP, MARKUP, MARKUP, ""], f"the text changed: {drawn}")

    error = json.dumps({"error": {"message": MARKUP}})
    for body, status, said in (error, 400, MARKUP), (f"{reply}data: {error}\n\n", 200, MARKUP), (reply, 200, "closed"):
        answer(body, status)
        expect(page.locator("#error")).to_contain_text(said)
        expect(page.locator("#message")).to_have_value(MARKUP)

    memory, weights = {"budget": 3 << 29, "resident": None}, {"hit_rate": 0.875, "flash_bytes": 5 << 20}
    stats = {"model": MARKUP, "context": 512, "queued": 0, "memory": memory, "weights": weights}
    page.route("**/v1/stats", lambda it: it.fulfill(json=stats))
    expect(page.locator("#model, #resident, #budget, #hit-rate")).to_contain_text([MARKUP, "–", "1.50 GiB", "87.5%"])


def main(ganglion: str, screenshot: str | None = None) -> None:
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not on the PATH")
    expect.set_options(timeout=15_000)
    with serving(ganglion) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        root, requests, incidents = server.url.removesuffix("v1"), [], []
        page.on("request", lambda it: requests.append(it.url))
        page.on("pageerror", lambda it: incidents.append(it.message))
        # What the content security policy blocks is only logged. The statuses are those that are provoked here.
        page.on("console", lambda it: None if re.search("status of 40[01]", it.text) else incidents.append(it.text))
        response = page.goto(root)
        policy = response.headers.get("content-security-policy", "") if response else ""
        require("default-src 'none'" in policy, f"the content security policy is {policy!r}")

        check_key(page)
        check_chat(page, server)
        if screenshot:
            page.screenshot(path=screenshot)
        check_stop(page, server)
        check_markup(page)
        page.set_viewport_size({"width": 360, "height": 640})
        require(page.evaluate("document.documentElement.scrollWidth") <= 360, "the page is wider than a phone")
        incidents += [url for url in requests if not url.startswith(root)]
        require(not incidents, f"the page left its origin or complained: {incidents}")
    print("the key, a streamed chat, its figures, Stop, errors and markup as text: passed")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
