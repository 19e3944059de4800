"""Many streams at once, and one client that does not read."""

import asyncio
from dataclasses import dataclass
from statistics import median

from benchmarks import peers
from benchmarks.client import Client, chat, checked
from benchmarks.figures import ABOUT_TEN, Figure, Result, Scale, number, table
from benchmarks.meter import MIB, Meter

STREAMS = 2000
TOKENS = 150  # enough for each stream's transcript to fill a block, which is when it takes most memory
PAUSE = 0.08
UNREAD_TOKENS = 300_000
PROBES = 300


@dataclass(frozen=True, slots=True)
class Crowd:
    streams: int
    idle_mib: float
    peak_mib: float
    cpu_seconds: float

    @property
    def growth_mib(self) -> float:
        return self.peak_mib - self.idle_mib

    def row(self) -> list[str]:
        memory = [number(self.peak_mib, "MiB"), number(self.growth_mib * 1024 / self.streams, "KiB")]
        return [f"{self.streams:,}", *memory, number(self.cpu_seconds, "s")]


async def measure(scale: Scale) -> Result:
    with peers.modelless() as backend:
        few = await _crowd(backend, scale(STREAMS // 10), scale(TOKENS, 20))
        many = await _crowd(backend, 10 * few.streams, scale(TOKENS, 20))
        slow = await _slow_reader(backend, scale)
    memory_ratio = many.growth_mib / max(few.growth_mib, 1)  # the allocator takes memory a MiB at a time
    figures = [
        Figure(f"Memory with {many.streams:,} concurrent streams", many.peak_mib, "MiB", "at most", 250),
        Figure("Ten times the streams: CPU", many.cpu_seconds / few.cpu_seconds, "x", "at most", ABOUT_TEN),
        Figure("Ten times the streams: added memory", memory_ratio, "x", "at most", ABOUT_TEN),
    ]
    crowds = table(("Streams", "Peak memory", "Added per stream", "CPU"), [few.row(), many.row()])
    return Result([*figures, *slow.figures], [crowds, *slow.tables])


async def _crowd(backend: peers.Peer, streams: int, tokens: int) -> Crowd:
    with peers.gateway_before(backend) as served:
        async with Client(served.url) as client:
            await client.ask(chat(2))
            meter = Meter(served.process.pid)
            idle = meter.resident_mib()
            load = client.ask_many(chat(tokens, PAUSE, together=streams), streams, streams)
            seconds, (peak, answers) = await meter.cpu_of(meter.peak_of(load))
    return Crowd(len(checked(answers, tokens)), idle, peak, seconds)


async def _slow_reader(backend: peers.Peer, scale: Scale) -> Result:
    tokens, begun, may_read = scale(UNREAD_TOKENS), asyncio.Event(), asyncio.Event()
    with peers.gateway_before(backend) as served:
        meter = Meter(served.process.pid)

        async def stall(reads: int) -> None:
            begun.set()
            await may_read.wait()

        async def generated() -> None:
            await asyncio.wait([reading, asyncio.create_task(begun.wait())], return_when="FIRST_COMPLETED")
            while any(replica["busy"] for replica in served.model("chat")["replicas"]):
                await asyncio.sleep(0.1)

        async with Client(served.url) as slow, Client(served.url) as other:
            before, idle = await _first_token_ms(other, scale), meter.resident_mib()
            reading = asyncio.create_task(slow.ask(chat(tokens), on_read=stall))
            peak, _ = await meter.peak_of(generated())
            during = await _first_token_ms(other, scale)
            may_read.set()
            answer = await reading
    answer.check(tokens)
    rows = [
        ("Answer left unread", number(sum(map(len, answer.reads)) / MIB, "MiB")),
        ("Memory that it added", number(peak - idle, "MiB")),
        ("Others' time to first token, before", number(before, "ms")),
        ("Others' time to first token, meanwhile", number(during, "ms")),
    ]
    figures = [
        Figure("Slow reader: added memory", peak - idle, "MiB", "at most", 16),
        Figure("Slow reader: delay to others", during - before, "ms", "at most", 0.5),
    ]
    return Result(figures, [table(("Slow reader", "Measured"), rows)])


async def _first_token_ms(client: Client, scale: Scale) -> float:
    answers = checked(await client.ask_many(chat(1), scale(PROBES, 5)), 1)
    return median(answer.first_token for answer in answers) * 1e3
