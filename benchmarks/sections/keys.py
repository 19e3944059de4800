"""What keeping keys apart costs: two keys that take turns, beside one key with the same conversations."""

import asyncio
import time
from statistics import median

from benchmarks import peers
from benchmarks.client import Broken, Client
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.sections.swaps import Talk
from tests.support.served import ONE_THREAD, Served

TOKENS, TURNS, ROUNDS = 1500, 6, 3
NAME = "Two keys that take turns, slower than one"


async def measure(scale: Scale) -> Result:
    starter, rows, costs = await peers.fetch_starter(), [], []
    model = {"source": str(starter.model), "args": ONE_THREAD, "preload": True}
    # With a --cache-ram of its own, a model with one key has llama-server keep its conversations.
    alone = {"models": {"chat": model | {"args": [*ONE_THREAD, "--cache-ram", "8192"]}}, "api_keys": ["ann"]}
    with (
        Served(alone, key="ann") as one,
        Served({"models": {"chat": model}, "api_keys": ["ann", "bob"]}, key="ann") as two,
    ):
        async with (
            Client(one.url, key="ann") as only,
            Client(two.url, key="ann") as ann,
            Client(two.url, key="bob") as bob,
        ):
            pairs = [
                [Talk(client, "chat", scale(TOKENS, 300), str(seed)) for seed, client in enumerate(clients)]
                for clients in ((only, only), (ann, bob))
            ]
            await asyncio.gather(*(_converse(each, 1) for each in pairs))  # reads the openings
            for _ in range(scale(ROUNDS)):
                # Side by side, on a core each, so that both meet the same noise.
                same, apart = await asyncio.gather(*(_converse(each, scale(TURNS)) for each in pairs))
                rows.append((number(same, "s"), number(apart, "s")))
                costs.append(100 * (apart / same - 1))
        if not two.metric("prompt_cache_operations_total", operation="restore_memory"):
            raise Broken("the keys never took a slot from each other")
    return Result([Figure(NAME, median(costs), "%", "at most", 5)], [table(("One key", "Two keys"), rows)])


async def _converse(talks: list[Talk], turns: int) -> float:
    started = time.perf_counter()
    for _ in range(turns):
        for talk in talks:
            await talk.turn()
    return time.perf_counter() - started
