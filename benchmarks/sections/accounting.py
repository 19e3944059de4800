"""What keys, budgets and stored usage add to an ordinary request."""

import asyncio
import contextlib
from statistics import median

from benchmarks import peers
from benchmarks.client import Broken, Client
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.meter import Meter
from benchmarks.sections.overhead import AT_ONCE, SMALL_TOKENS, Subject
from tests.support.served import Served

ROUNDS, REQUESTS = 9, 800  # a batch lasts long enough to hold its share of the writes
KEY = "sk-of-the-benchmark"
WITHOUT, WITH = "No keys, `state: off`", "A key with a budget, usage in SQLite"
CONFIGS = {
    WITHOUT: {"state": "off"},
    WITH: {"api_keys": [{"name": "app", "key": KEY, "limits": {"tokens": "1000B/month"}}]},
}


async def measure(scale: Scale) -> Result:
    async with contextlib.AsyncExitStack() as stack:
        models = {"chat": {"urls": [stack.enter_context(peers.modelless()).url], "preload": True}}
        gateways, subjects = {}, {}
        for name, config in CONFIGS.items():
            key = KEY if "api_keys" in config else None
            served = gateways[name] = stack.enter_context(Served({"models": models} | config, key=key))
            client = await stack.enter_async_context(Client(served.url, key=key))
            subjects[name] = Subject(client, Meter(served.process.pid), scale(REQUESTS, AT_ONCE))
        for _ in range(scale(ROUNDS) + 1):  # both at once, since the machine's speed drifts by more than this
            await asyncio.gather(*(each.cost_requests("plain") for each in subjects.values()))
        stored = sum(row["generated_tokens"] for row in gateways[WITH].http.get("/usage").json()["usage"])
    if stored != (sent := (scale(ROUNDS) + 1) * subjects[WITH].requests * SMALL_TOKENS):
        raise Broken(f"{sent} tokens were generated, and {stored} stored")
    cpu = {name: each.cpu["plain"][1:] for name, each in subjects.items()}  # the first round warms up
    ratio = median(on / off for on, off in zip(cpu[WITH], cpu[WITHOUT], strict=True))
    rows = [(name, number(median(samples) * 1e6, "µs")) for name, samples in cpu.items()]
    figure = Figure("CPU with keys, budgets and usage, against without", ratio, "x", "at most", 1.1)
    return Result([figure], [table(("", "CPU per small request"), rows)])
