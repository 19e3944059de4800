"""A server that speaks llama-server's wire format and has no model, so that only the proxy's cost is left.

It answers `words` or else `max_tokens` known words. A last message that ends in `pause=SECONDS` sets the time
between them.
With `together: N` in the body, no stream gets its second word until N streams have had their first.
"""

import argparse
import asyncio
import contextlib
import functools
import re
import secrets
import time
from collections.abc import AsyncIterator

import aiohttp
import orjson
import uvloop
from aiohttp import web

from gateway.core.types import Json

SLOTS = 4096
BUILD = "b1-modelless"
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + "
    "'<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
BYTES_PER_TOKEN = 4
_PAUSE = re.compile(r"pause=([\d.]+)$")


def word(position: int) -> str:
    return f" w{position * 7919 % 10007}"


def text_of(tokens: int) -> str:
    return "".join(map(word, range(tokens)))


class Modelless:
    """With `tokenizer`, the URL of a real llama-server, prompts are templated and counted by that."""

    def __init__(self, n_ctx: int, tokenizer: str | None) -> None:
        self._n_ctx, self._tokenizer = n_ctx, tokenizer
        self._busy = 0
        self._barrier = functools.cache(asyncio.Barrier)  # one for each number of streams

    def application(self) -> web.Application:
        app = web.Application(client_max_size=2**30)
        app.cleanup_ctx.append(self._session)
        for path in ("/health", "/props", "/v1/models", "/slots"):
            app.router.add_get(path, self._describe)
        for path in ("/apply-template", "/tokenize"):
            app.router.add_post(path, self._look_up)
        app.router.add_post("/v1/chat/completions", self._chat)
        return app

    async def _session(self, app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as self._http:
            yield

    async def _describe(self, request: web.Request) -> web.Response:
        meta = {"n_vocab": 49152, "n_ctx": self._n_ctx, "n_ctx_train": self._n_ctx}
        match request.path:
            case "/health":
                return _json({"status": "ok"})
            case "/v1/models":
                return _json({"object": "list", "data": [{"id": "chat", "object": "model", "meta": meta}]})
            case "/slots":
                return _json([{"id": slot, "is_processing": slot < self._busy} for slot in range(SLOTS)])
        return _json(
            {
                "default_generation_settings": {"n_ctx": self._n_ctx},
                "total_slots": SLOTS,
                "modalities": {"vision": False, "audio": False},
                "chat_template": TEMPLATE,
                "chat_template_caps": {"supports_system_role": True},
                "build_info": BUILD,
            }
        )

    async def _look_up(self, request: web.Request) -> web.Response:
        return _json(await self._ask(request.path, orjson.loads(await request.read())))

    async def _ask(self, path: str, body: Json) -> Json:
        if self._tokenizer:
            async with self._http.post(self._tokenizer + path, data=orjson.dumps(body)) as response:
                response.raise_for_status()
                return dict(orjson.loads(await response.read()))
        if path == "/tokenize":
            return {"tokens": [1] * (len(body["content"]) // BYTES_PER_TOKEN)}
        turns = (f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in body["messages"])
        return {"prompt": "".join(turns) + "<|im_start|>assistant\n"}

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        started = time.perf_counter()
        prompt = (await self._ask("/apply-template", {"messages": body["messages"]}))["prompt"]
        prompt_tokens = len((await self._ask("/tokenize", {"content": prompt}))["tokens"])
        tokens = body.get("words") or body.get("max_tokens") or body["n_predict"]
        asked = _PAUSE.search(body["messages"][-1]["content"][-32:])
        pause = float(asked[1]) if asked else 0
        totals = _totals(prompt_tokens, tokens, time.perf_counter() - started, pause)
        head = {
            "created": int(time.time()),
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "model": "chat",
            "system_fingerprint": BUILD,
        }
        if not body.get("stream"):
            message = {"role": "assistant", "content": text_of(tokens)}
            choices = [{"finish_reason": "length", "index": 0, "message": message}]
            return _json({"choices": choices, **head, "object": "chat.completion", **totals})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._busy += 1
        try:
            with contextlib.suppress(ConnectionError):  # a peer may hang up at the last event
                await response.prepare(request)
                head["object"] = "chat.completion.chunk"
                barrier = self._barrier(body["together"]) if "together" in body else None
                await _stream(response, body, tokens, pause, head, totals, barrier)
        finally:
            self._busy -= 1
        return response


async def _stream(
    response: web.StreamResponse,
    body: Json,
    tokens: int,
    pause: float,
    head: Json,
    totals: Json,
    barrier: asyncio.Barrier | None,
) -> None:
    """The chunks are llama-server's: the role comes with the first token, the usage with the finish."""

    def event(delta: Json, finish: str | None = None, **more: object) -> bytes:
        return _event({"choices": [{"finish_reason": finish, "index": 0, "delta": delta}], **head, **more})

    await response.write(event({"role": "assistant", "content": None}) + event({"content": word(0)}))
    if barrier:
        await barrier.wait()
    for position in range(1, tokens):
        if pause:
            await asyncio.sleep(pause)
        await response.write(event({"content": word(position)}))
    if (body.get("stream_options") or {}).get("include_usage"):
        await response.write(event({}, "length") + _event({"choices": [], **head, **totals}))
    else:
        await response.write(event({}, "length", timings=totals["timings"]))
    await response.write(b"data: [DONE]\n\n")


def _totals(prompt: int, generated: int, seconds: float, pause: float) -> Json:
    usage = {"completion_tokens": generated, "prompt_tokens": prompt, "total_tokens": prompt + generated}
    timings = {"cache_n": prompt - 1, "prompt_n": 1, "prompt_ms": seconds * 1e3}
    return {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": prompt - 1}},
        "timings": timings
        | {"predicted_n": generated, "predicted_ms": max((generated - 1) * pause * 1e3, 0.001)},
    }


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--tokenizer")
    options = parser.parse_args()
    web.run_app(
        Modelless(options.context, options.tokenizer).application(),
        host="127.0.0.1",
        port=options.port,
        backlog=SLOTS,
        access_log=None,
        shutdown_timeout=0.1,
        loop=uvloop.new_event_loop(),
    )
