"""Direct, llama-server's router mode and the gateway, on the real starter model."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks import peers
from benchmarks.client import Answer, Broken, Client, chat
from benchmarks.figures import Figure, Result, Scale, number, table
from benchmarks.meter import Meter

DIRECT, ROUTER, GATEWAY = "Direct", "Router mode", "llama-gateway"
FIRST_TOKENS = 240
STREAMS = 36
STREAM_TOKENS = 40


@dataclass(slots=True)
class Subject:
    client: Client
    meter: Meter | None = None
    first_tokens: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    request_cpu: float = 0
    stream_cpu: list[float] = field(default_factory=list)

    async def generate(self, tokens: int) -> Answer:
        answer = await self.client.ask(chat(tokens, temperature=0, ignore_eos=True))
        if not answer.text() or answer.timings["predicted_n"] != tokens:
            raise Broken(f"asked for {tokens} tokens, got {answer.timings['predicted_n']}")
        return answer

    def cpu_seconds(self) -> float:
        return self.meter.cpu_seconds() if self.meter else 0

    def first_token_ms(self, percentile: int) -> float:
        return quantiles(self.first_tokens, n=100, method="inclusive")[percentile - 1] * 1e3


async def measure(scale: Scale) -> Result:
    starter, tokens = await peers.fetch_starter(), scale(STREAM_TOKENS, 8)
    async with contextlib.AsyncExitStack() as stack:

        async def subject(address: str | Path) -> Subject:
            return Subject(await stack.enter_async_context(Client(address, reuse=False)))

        served = stack.enter_context(peers.gateway_on(starter))
        router = stack.enter_context(peers.llama_server(starter, as_router=True))
        # Two processes of one model differ by more than the gateway costs, so direct uses the gateway's own.
        (backend,) = served.pids("chat")
        subjects = {
            DIRECT: await subject(_socket_of(backend)),
            ROUTER: await subject(router.url),
            GATEWAY: await subject(served.url),
        }
        for each in subjects.values():
            await each.generate(2)
        subjects[GATEWAY].meter = Meter(served.process.pid, [backend])
        children = psutil.Process(router.meter.pid).children()
        subjects[ROUTER].meter = Meter(router.meter.pid, [child.pid for child in children])
        await _time_first_tokens(list(subjects.values()), scale(FIRST_TOKENS, 5))
        kept = [
            Subject(subjects[DIRECT].client),
            Subject(await stack.enter_async_context(Client(served.url))),
        ]
        await _time_first_tokens(kept, scale(FIRST_TOKENS, 5))
        await _time_streams(list(subjects.values()), scale(STREAMS, 2), tokens)
        return _result(subjects, tokens, _added(*kept))


async def _time_first_tokens(subjects: list[Subject], rounds: int) -> None:
    before = [each.cpu_seconds() for each in subjects]
    for turn in range(rounds):
        for each in _in_turn(subjects, turn):
            # Two tokens, or the work of ending the answer would stand before its first token.
            each.first_tokens.append((await each.generate(2)).first_token)
    for each, spent in zip(subjects, before, strict=True):
        each.request_cpu = (each.cpu_seconds() - spent) / rounds


async def _time_streams(subjects: list[Subject], rounds: int, tokens: int) -> None:
    for turn in range(rounds):
        for each in _in_turn(subjects, turn):
            spent = each.cpu_seconds()
            answer = await each.generate(tokens)
            each.stream_cpu.append(each.cpu_seconds() - spent)
            each.rates.append(tokens / (answer.arrivals[-1] - answer.sent))


def _in_turn(subjects: list[Subject], turn: int) -> list[Subject]:
    """Both directions and every start, so that each follows each of the others equally often."""
    start = turn % len(subjects)
    rotated = subjects[start:] + subjects[:start]
    return rotated[::-1] if turn % 2 else rotated


def _socket_of(pid: int) -> Path:
    process = psutil.Process(pid)
    command = process.cmdline()
    return Path(process.cwd(), command[command.index("--host") + 1])


def _added(direct: Subject, other: Subject) -> list[float]:
    return [1e3 * (a - b) for a, b in zip(other.first_tokens, direct.first_tokens, strict=True)]


def _with_interval(samples: list[float], unit: str) -> str:
    """The median, and the order statistics that hold the true one with 95% confidence."""
    ordered = sorted(samples)
    low = max(int(len(samples) / 2 - 0.98 * len(samples) ** 0.5) - 1, 0)
    return f"{number(median(samples), unit)} ({number(ordered[low])} to {number(ordered[-1 - low])})"


def _result(subjects: dict[str, Subject], tokens: int, kept: list[float]) -> Result:
    direct = subjects[DIRECT]

    def shares(each: Subject) -> list[float]:
        return [100 * rate / base for rate, base in zip(each.rates, direct.rates, strict=True)]

    def column(each: Subject) -> list[str]:
        speed = [number(median(each.rates)), _with_interval(shares(each), "%") if each.meter else ""]
        waits = [number(each.first_token_ms(percentile), "ms") for percentile in (50, 99)]
        if each.meter is None:
            return [*speed, *waits, "", "", "", ""]
        per_token = (median(each.stream_cpu) - each.request_cpu) / (tokens - 2)
        costs = [number(each.request_cpu * 1e6, "µs"), number(per_token * 1e6, "µs")]
        return [
            *speed,
            *waits,
            _with_interval(_added(direct, each), "ms"),
            *costs,
            number(each.meter.resident_mib(), "MiB"),
        ]

    names = (
        "Tokens per second",
        "Against direct",
        "Time to first token, median",
        "Time to first token, p99",
        "Added time to first token, median",
        "Proxy's CPU per request of two tokens",
        "Proxy's CPU per token",
        "Proxy's resident memory",
    )
    figures = [
        Figure(
            "Real model: tokens per second, against direct",
            median(shares(subjects[GATEWAY])),
            "%",
            "at least",
            98,
        ),
        Figure(
            "Real model: added time to first token, median",
            median(_added(direct, subjects[GATEWAY])),
            "ms",
            "at most",
            2,
        ),
    ]
    rows = zip(names, *map(column, subjects.values()), strict=True)
    note = (
        f"For a client that keeps its connection, as SDKs do, the gateway adds {_with_interval(kept, 'ms')}."
    )
    return Result(figures, [table(("", *subjects), rows), note])
