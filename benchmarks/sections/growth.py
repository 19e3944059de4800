"""Whether ten times the input, or ten times the models, costs about ten times as much."""

from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median

import orjson

from benchmarks import peers
from benchmarks.client import Broken, Client, chat, checked
from benchmarks.figures import ABOUT_TEN, Figure, Result, Scale, number, table
from benchmarks.meter import Meter
from benchmarks.prose import prose
from tests.chaos.neighbour import LINES, letters
from tests.support.models.puppet import puppet_model
from tests.support.served import Served

MODELS = 30
ROUNDS = 3
LEAST_MIB = 3  # about half of this fits in what the allocator already has, so less is no measure
Work = Callable[[Client, int, int], Awaitable[object]]  # of a size, and different in each round


async def measure(scale: Scale) -> Result:
    figures, rows = [], []
    forgetful = {"models": {"chat": puppet_model(context=4096, overflow="truncate", preload=True)}}
    # A context so large that no body here needs counting: that would be the backend's cost.
    with peers.modelless(context=2**26) as backend:
        modelless, real = partial(peers.gateway_before, backend), partial(Served, forgetful)
        for name, size, gateway, work in (
            ("messages", 1000, modelless, _messages),
            ("messages to cut down", 2000, real, _too_many_messages),
            ("tokens of an answer", 5000, modelless, _answer),
            ("characters to verify", 100_000, real, _verification),
            ("tools", 100, modelless, _tools),
        ):
            sizes = scale(size), 10 * scale(size)
            small, large = costs = [await _cost(gateway(), work, each, scale(ROUNDS)) for each in sizes]
            memory = max(large[1], LEAST_MIB) / max(small[1], LEAST_MIB)
            figures += [
                Figure(f"Ten times the {name}: CPU", large[0] / small[0], "x", "at most", ABOUT_TEN),
                Figure(f"Ten times the {name}: memory", memory, "x", "at most", ABOUT_TEN),
            ]
            rows += [
                (f"{each:,} {name}", number(seconds * 1e3, "ms"), number(mib, "MiB"))
                for each, (seconds, mib) in zip(sizes, costs, strict=True)
            ]
        few, many = [await _models(backend, scale(MODELS) * factor) for factor in (1, 10)]
    figures.append(Figure("Ten times the models: CPU", many[1] / few[1], "x", "at most", ABOUT_TEN))
    rows += [(work, number(seconds * 1e3, "ms"), "") for work, seconds in (few, many)]
    return Result(figures, [table(("Work", "CPU", "Added memory at the peak"), rows)])


async def _cost(gateway: Served, work: Work, size: int, rounds: int) -> tuple[float, float]:
    """Seconds and MiB, of a new gateway that has done the same work at the least size."""
    with gateway as served:
        meter = Meter(served.process.pid)
        async with Client(served.url) as client:
            await work(client, 2, rounds)
            before = meter.reset_peak()
            seconds = [(await meter.cpu_of(work(client, size, serial)))[0] for serial in range(rounds)]
            return median(seconds), meter.peak_mib() - before


async def _messages(client: Client, size: int, serial: int) -> None:
    history = [{"role": "user", "content": prose(175, at + serial)} for at in range(size)]
    (await client.ask(chat(1, history=history))).check(1)


async def _too_many_messages(client: Client, size: int, serial: int) -> None:
    (await client.ask(chat(1, history=letters(size | 1)))).text()


async def _answer(client: Client, size: int, serial: int) -> None:
    (await client.ask(chat(size, stream=False))).check(size)


async def _verification(client: Client, size: int, serial: int) -> None:
    text = prose(size // 4 + 1, serial)[:size].strip() + "\nEND"
    answer = await client.ask(orjson.dumps({"grammar": LINES, "samples": [text]}), "/grammar")
    if orjson.loads(b"".join(answer.reads))["samples"] != [{"valid": True}]:
        raise Broken("the text was not found to obey its grammar")


async def _tools(client: Client, size: int, serial: int) -> None:
    def function(at: int) -> object:
        properties = {
            f"field_{serial}_{at}_{n}": {"type": "string", "description": prose(12, n)} for n in range(5)
        }
        return {"name": f"tool_{at}", "parameters": {"type": "object", "properties": properties}}

    tools = [{"type": "function", "function": function(at)} for at in range(size)]
    (await client.ask(chat(1, tools=tools, tool_choice="none"))).check(1)


async def _models(backend: peers.Peer, count: int) -> tuple[str, float]:
    added = {f"model-{at}": {"urls": [backend.url]} for at in range(count)}
    with peers.gateway_before(backend) as served:
        async with Client(served.url) as client:

            async def add_and_use() -> None:
                served.reconfigure({"models": served.config["models"] | added})
                for name in added:
                    checked(await client.ask_many(chat(1, model=name), 5), 1)

            await client.ask(chat(1))
            seconds, _ = await Meter(served.process.pid).cpu_of(add_and_use())
    return f"Adding {count} models, and five requests to each", seconds
