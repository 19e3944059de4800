"""Two replicas of the starter model: what cache-aware routing saves, and what a crash costs a client."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks import peers
from benchmarks.client import Broken, Client, chat
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.prose import prose
from gateway.core.types import Json
from tests.support.served import Served, until

ROUNDS = 5
CHATS = 6
TURNS = 6
TURN_WORDS = 60
REPLY_TOKENS = 4
TOKENS_BEFORE_CRASH = 16


@dataclass(frozen=True, slots=True)
class Work:
    seconds: float
    evaluated: int  # prompt tokens that no cache held


async def measure(scale: Scale) -> Result:
    starter = await peers.fetch_starter()
    ideal, round_robin, ours, pauses = [], [], [], []
    for _ in range(scale(ROUNDS)):
        # Every way of routing gets new processes, so that all begin with empty caches.
        with peers.llama_server(starter) as one, peers.llama_server(starter) as other:
            ideal.append(await _converse([one.url, other.url], scale))
        with (
            peers.llama_server(starter) as one,
            peers.llama_server(starter) as other,
            peers.nginx([one, other], keepalive=False) as nginx,
        ):
            round_robin.append(await _converse([nginx.url], scale))
        with peers.gateway_on(starter, replicas=2) as served:
            until(lambda: len(served.pids("chat")) == 2)
            ours.append(await _converse([served.url], scale))
            pauses.append(await _pause_at_crash(served))
    ways = {"Ideal: each chat pinned": ideal, "nginx round-robin": round_robin, "llama-gateway": ours}
    rows = [
        (
            name,
            _spread([run.evaluated for run in runs], ""),
            _spread([run.seconds for run in runs], "s"),
            _spread(_sooner(runs, round_robin), "x") if runs is not round_robin else "",
        )
        for name, runs in ways.items()
    ]
    sooner = median(_sooner(ours, round_robin))
    excess = median(run.evaluated / best.evaluated for run, best in zip(ours, ideal, strict=True))
    figures = [
        Figure("Two replicas: sooner than nginx round-robin", sooner, "x", "at least", 1.3),
        Figure("Two replicas: prompt tokens evaluated, against ideal", excess, "x", "at most", 1.05),
        Figure("Pause at a crash, with a spare replica, median", median(pauses), "s", "at most", 1),
    ]
    header = "Routing", "Prompt tokens evaluated", "Time for all chats", "Sooner than round-robin"
    return Result(figures, [table(header, rows), f"Pause at a crash: {_spread(pauses, 's')}."])


def _sooner(runs: Sequence[Work], others: Sequence[Work]) -> list[float]:
    return [other.seconds / run.seconds for run, other in zip(runs, others, strict=True)]


def _spread(values: Sequence[float], unit: str) -> str:
    return f"{number(median(values), unit)} ({number(min(values))} to {number(max(values))})"


async def _converse(urls: Sequence[str], scale: Scale) -> Work:
    """All chats at once, spread evenly over `urls`."""
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(url, reuse=False)) for url in urls]
        started = time.perf_counter()
        chats = (_one_chat(clients[at % len(clients)], at, scale) for at in range(scale(CHATS, 2)))
        evaluated = sum(await asyncio.gather(*chats))
        return Work(time.perf_counter() - started, evaluated)


async def _one_chat(client: Client, which: int, scale: Scale) -> int:
    history: list[Json] = []
    evaluated = 0
    for turn in range(scale(TURNS, 2)):
        history.append({"role": "user", "content": prose(scale(TURN_WORDS, 10), f"{which}.{turn}")})
        answer = await client.ask(chat(REPLY_TOKENS, history=history, temperature=0, ignore_eos=True))
        history.append({"role": "assistant", "content": answer.text()})
        evaluated += answer.timings["prompt_n"]
    return evaluated


async def _pause_at_crash(served: Served) -> float:
    async def kill_midway(reads: int) -> None:
        if reads == TOKENS_BEFORE_CRASH:
            served.signal_busy("chat")

    resumed = served.metric("resumes_total")
    async with Client(served.url) as client:
        request = chat(2 * TOKENS_BEFORE_CRASH, temperature=0, ignore_eos=True)
        answer = await client.ask(request, on_read=kill_midway)
    if not answer.text() or served.metric("resumes_total") != resumed + 1:
        raise Broken("the kill did not interrupt the stream")
    return answer.longest_gap
