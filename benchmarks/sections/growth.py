"""Whether ten times the body, or ten times the models, costs about ten times as much."""

from statistics import median

from benchmarks import peers
from benchmarks.client import Client, chat, checked
from benchmarks.figures import ABOUT_TEN, Figure, Result, Scale, number, table
from benchmarks.meter import MIB, Meter
from benchmarks.prose import prose

MESSAGES = 1000  # of about a KiB each
MODELS = 30
ROUNDS = 5


async def measure(scale: Scale) -> Result:
    # A context so large that no body here needs counting: that would be the backend's cost.
    with peers.modelless(context=2**26) as backend:
        sections = {
            "body": await _bodies(backend, scale(MESSAGES), scale(ROUNDS)),
            "models": [await _models(backend, scale(MODELS) * factor) for factor in (1, 10)],
        }
    figures = [
        Figure(f"Ten times the {name}: CPU", large / small, "x", "at most", ABOUT_TEN)
        for name, ((_, small), (_, large)) in sections.items()
    ]
    rows = [(work, number(seconds * 1e3, "ms")) for pair in sections.values() for work, seconds in pair]
    return Result(figures, [table(("Work", "CPU"), rows)])


async def _bodies(backend: peers.Peer, messages: int, rounds: int) -> list[tuple[str, float]]:
    history = [{"role": "user", "content": prose(175, at)} for at in range(10 * messages)]
    samples: dict[bytes, list[float]] = {
        chat(1, history=history[:messages]): [],
        chat(1, history=history): [],
    }
    with peers.gateway_before(backend) as served:
        async with Client(served.url) as client:
            for _ in range(rounds):
                for body, costs in samples.items():
                    seconds, answers = await Meter(served.process.pid).cpu_of(client.ask_many(body, 4))
                    costs.append(seconds / len(checked(answers, 1)))
    return [(f"A body of {number(len(body) / MIB, 'MiB')}", median(costs)) for body, costs in samples.items()]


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
