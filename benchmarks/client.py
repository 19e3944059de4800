"""Sends chat requests, notes when each piece of an answer came, and accepts only whole answers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Self

import aiohttp
import orjson

from benchmarks.modelless import text_of
from gateway.core.types import Json

CHAT = "/v1/chat/completions"
OLLAMA_CHAT = "/api/chat"
GIVE_UP_SECONDS = 1200


class Broken(Exception):
    """Something did not work, so there is nothing to measure."""


@dataclass(slots=True)
class Answer:
    """The bytes are parsed only afterwards, so that the client stays out of the way."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    reads: list[bytes] = field(default_factory=list)

    @property
    def first_token(self) -> float:
        """Seconds until the first read that holds text. An event that only names the role does not count."""
        for arrived, data in zip(self.arrivals, self.reads, strict=True):
            if has_text(data):
                return arrived - self.sent
        raise Broken("the answer has no text")

    @property
    def longest_gap(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.arrivals))

    @property
    def timings(self) -> Json:
        """llama-server's own account of the request."""
        return dict(self._events()[-1]["timings"])

    @property
    def usage(self) -> Json:
        """Of a stream that asked for it."""
        return dict(self._events()[-1]["usage"])

    def text(self) -> str:
        """Raises Broken unless the answer ran to its token limit and said so."""
        events = self._events()
        choices = [choice for event in events for choice in event.get("choices", [event])]
        ends = [choice.get("finish_reason") or choice.get("done_reason") for choice in choices]
        if "length" not in ends or any("error" in event for event in events):
            raise Broken(f"the answer did not finish: {events[-1:]}")
        return "".join(
            (each.get("delta") or each.get("message") or {}).get("content") or "" for each in choices
        )

    def check(self, tokens: int) -> None:
        """For an answer of the modelless backend, whose every word is known."""
        if (text := self.text()) != text_of(tokens):
            raise Broken(f"expected {tokens} known words, got {len(text.split())}: ...{text[-80:]}")

    def _events(self) -> list[Json]:
        lines = [line for line in b"".join(self.reads).splitlines() if line and not line.startswith(b":")]
        events = [line.removeprefix(b"data: ") for line in lines]
        if lines and lines[0].startswith(b"data: ") and events.pop() != b"[DONE]":
            raise Broken("the stream lacks its last event")
        return [orjson.loads(event) for event in events]


def has_text(data: bytes) -> bool:
    return b'"content":"' in data.replace(b'"content":""', b"")


def chat(
    tokens: int, pause: float = 0, history: list[Json] | None = None, stream: bool = True, **more: object
) -> bytes:
    content = "Name a few animals that live in the Andes." + (f" pause={pause}" if pause else "")
    messages = history or [{"role": "user", "content": content}]
    return orjson.dumps(
        {"model": "chat", "messages": messages, "max_tokens": tokens, "stream": stream} | more
    )


def as_ollama(request: bytes) -> bytes:
    body = orjson.loads(request)
    body["options"] = {"num_predict": body.pop("max_tokens")}
    return orjson.dumps(body)


class Client:
    """`reuse` must be off for a real llama-server, which closes after a stream without saying so."""

    def __init__(self, address: str | Path, reuse: bool = True, key: str | None = None) -> None:
        connector: aiohttp.BaseConnector
        if isinstance(address, Path):
            url, connector = "http://localhost", aiohttp.UnixConnector(str(address), force_close=not reuse)
        else:
            url, connector = address, aiohttp.TCPConnector(limit=0, force_close=not reuse)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self.http = aiohttp.ClientSession(
            url,
            connector=connector,
            headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(GIVE_UP_SECONDS),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.http.close()

    async def ask(
        self, body: bytes, path: str = CHAT, on_read: Callable[[int], Awaitable[None]] | None = None
    ) -> Answer:
        """`on_read` gets the number of reads so far. Nothing more is read until it returns."""
        answer = Answer(time.perf_counter())
        async with self.http.post(path, data=body) as response:
            if response.status != 200:
                raise Broken(f"{response.url} answered {response.status}: {(await response.text())[:500]}")
            async for data in response.content.iter_any():
                answer.arrivals.append(time.perf_counter())
                answer.reads.append(data)
                if on_read:
                    await on_read(len(answer.reads))
        return answer

    async def ask_many(self, body: bytes, count: int, at_once: int = 1, path: str = CHAT) -> list[Answer]:
        turns = iter(range(count))

        async def take_turns() -> list[Answer]:
            return [await self.ask(body, path) for _ in turns]

        shares = await asyncio.gather(*(take_turns() for _ in range(at_once)))
        return [answer for share in shares for answer in share]


def checked(answers: list[Answer], tokens: int) -> list[Answer]:
    for answer in answers:
        answer.check(tokens)
    return answers
