"""What the prompt cache costs where nothing is ever swapped, and so nothing restored."""

import asyncio
import tempfile
import time
from statistics import median

from benchmarks import peers
from benchmarks.client import Broken, Client
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.sections.swaps import Talk
from tests.support.conversations import saves
from tests.support.served import ONE_THREAD, Served

CHATS, TOKENS, TURNS, ROUNDS = 3, 500, 4, 3


async def measure(scale: Scale) -> Result:
    starter = await peers.fetch_starter()
    model = {
        "source": str(starter.model),
        "context": 4096,
        "shared_kv": True,
        "args": ONE_THREAD,
        "preload": True,
    }
    config, rows, costs = {"models": {"chat": model}}, [], []
    for _ in range(scale(ROUNDS)):
        with (
            tempfile.TemporaryDirectory() as folder,
            Served(config) as plain,
            Served(config | {"prompt_cache": {"size": "2GiB", "dir": folder}}) as saving,
        ):
            # Side by side, on a core each, so that both meet the same noise.
            without, with_it = await asyncio.gather(*(_converse(each.url, scale) for each in (plain, saving)))
            if not (count := saves(saving)):
                raise Broken("the prompt cache saved nothing")
            rows.append((number(without, "s"), number(with_it, "s"), f"{count:.0f}"))
            costs.append(100 * (1 - without / with_it))
    figure = Figure("Throughput lost to the prompt cache, with no swaps", median(costs), "%", "at most", 3)
    return Result([figure], [table(("Without the cache", "With it", "Saves"), rows)])


async def _converse(url: str, scale: Scale) -> float:
    """With no pause, so every save is one that a request waits for."""
    async with Client(url) as client:
        talks = [Talk(client, "chat", scale(TOKENS, 300), str(seed)) for seed in range(CHATS)]
        started = time.perf_counter()
        for _ in range(scale(TURNS)):
            for talk in talks:
                await talk.turn()
        return time.perf_counter() - started
