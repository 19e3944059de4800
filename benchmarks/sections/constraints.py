"""What a verdict on a grammar or a schema costs, and whether a hostile one holds other streams up."""

import asyncio
import time
from collections.abc import Callable, Iterator
from itertools import count
from statistics import median

import orjson

from benchmarks import peers
from benchmarks.client import Broken, Client, chat
from benchmarks.figures import ABOUT_TEN, Figure, Result, Scale, number, table
from benchmarks.meter import MIB
from gateway.checks.cache import VerdictCache
from gateway.checks.checker import Checker
from gateway.checks.grammars import GrammarTarget
from gateway.checks.sandbox.sandbox import Sandbox
from gateway.config.settings import Limits
from gateway.core.types import Json
from gateway.dialects.constraints import read_raw_constraints
from gateway.wire.structure import MAX_CONTAINERS

SMALL, MEDIUM, LARGE = 10_000, 100_000, 1_000_000
PAUSE = 0.01
WITNESS_TOKENS = 50


async def measure(scale: Scale) -> Result:
    library = (await peers.fetch_starter()).library
    sandbox, serials = Sandbox(), count()
    checker = Checker(sandbox, VerdictCache(Limits().verdict_cache, lambda hit: None))
    target = GrammarTarget("benchmark", library, 49152, _no_backend)

    async def seconds(request: bytes) -> float:
        body = orjson.loads(request)  # anew each time, as a string that was hashed before would cost less
        started = time.perf_counter()
        await checker.admit(*read_raw_constraints(body), target, Limits().constraint)
        return time.perf_counter() - started

    async def cold_ms(make: Callable[[int, int], Json], size: int, samples: int) -> float:
        return 1e3 * median([await seconds(orjson.dumps(make(size, next(serials)))) for _ in range(samples)])

    figures, rows = [], []
    try:
        for kind, make in (("grammar", _grammar), ("schema", _schema)):
            known = orjson.dumps(make(SMALL, next(serials)))
            cached = 1e6 * median([await seconds(known) for _ in range(scale(2000, 3))])
            small = await cold_ms(make, SMALL, scale(100, 3))
            medium = await cold_ms(make, scale(MEDIUM, 1000), scale(9))
            large = await cold_ms(make, scale(LARGE, 10_000), scale(3))
            rows.append(
                [kind, number(cached, "µs"), *(number(each, "ms") for each in (small, medium, large))]
            )
            figures += [
                Figure(f"Cached verdict on a 10 KB {kind}", cached, "µs", "at most", 50),
                Figure(f"Cold verdict on a 10 KB {kind}, median", small, "ms", "at most", 10),
                Figure(f"Ten times the {kind}, up to 1 MB: time", large / medium, "x", "at most", ABOUT_TEN),
            ]
    finally:
        await sandbox.close()
    costs = table(("Constraint", "Cached, 10 KB", "Cold, 10 KB", "Cold, 100 KB", "Cold, 1 MB"), rows)
    hostile = await _under_hostile_constraints(scale(MIB - 1024))
    return Result([*figures, *hostile.figures], [costs, *hostile.tables])


async def _under_hostile_constraints(size: int) -> Result:
    rows, delays = [], []
    with peers.modelless() as backend, peers.gateway_before(backend) as served:
        async with Client(served.url) as client:
            for name, request in _hostile(size):
                verdict = asyncio.create_task(_verdict(client, request))
                delays.append(await _longest_delay(client, verdict))
                outcome, seconds = verdict.result()
                rows.append((name, outcome, number(seconds, "s"), number(delays[-1], "ms")))
    figure = Figure(
        "Longest hold-up of a stream by a hostile 1 MiB constraint", max(delays), "ms", "at most", 50
    )
    return Result([figure], [table(("Hostile constraint", "Verdict", "After", "Longest hold-up"), rows)])


async def _longest_delay(client: Client, meanwhile: asyncio.Task[tuple[str, float]]) -> float:
    """Milliseconds by which any token came late, the first included, in streams that follow each other."""
    longest = 0.0
    while not meanwhile.done():
        answer = await client.ask(chat(WITNESS_TOKENS, PAUSE))
        answer.check(WITNESS_TOKENS)
        longest = max(longest, answer.first_token, answer.longest_gap - PAUSE)
    return longest * 1e3


async def _verdict(client: Client, request: bytes) -> tuple[str, float]:
    await asyncio.sleep(5 * PAUSE)  # until a stream is under way
    started = time.perf_counter()
    async with client.http.post("/grammar", data=request) as response:
        answer = await response.read()
    if response.status >= 500:
        raise Broken(f"a hostile constraint got a {response.status}: {answer[:300]!r}")
    outcome = "served" if response.ok else f"`{orjson.loads(answer)['error']['code']}`"
    return outcome, time.perf_counter() - started


def _hostile(size: int) -> Iterator[tuple[str, bytes]]:
    depth, levels = size // 2 - 8, size // 40
    doubling = "".join(f'r{at} ::= r{at + 1} "a" | r{at + 1} "b"\n' for at in range(levels))
    references = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(size // 80)} | {
        f"d{size // 80}": {"type": "string"}
    }
    constraints: dict[str, Json] = {
        "Nested parentheses": {"grammar": f'root ::= {"(" * depth}"a"{")" * depth}'},
        "Rules that double": {"grammar": f'root ::= r0\n{doubling}r{levels} ::= "c"'},
        "References that double": {"json_schema": {"$ref": "#/$defs/d0", "$defs": references}},
        "A pattern of nested repeats": {"json_schema": {"type": "string", "pattern": "(a*)*" * (size // 5)}},
        "An enum of as many lists as a body may hold": {
            "json_schema": {"enum": [["abc"]] * min(size // 8, MAX_CONTAINERS - 10)}
        },
    }
    for name, constraint in constraints.items():
        yield name, orjson.dumps(constraint)


def _grammar(size: int, serial: int) -> Json:
    """A script: each step is one of twenty commands, with arguments, a choice and an optional part."""
    rules = [
        f'command-{at:05} ::= "run_{serial:04}_{at:05}(" name "," ws ("fast" | "safe") ("," ws number)? ")"'
        for at in range(size // 103)
    ]
    names = [rule.partition(" ")[0] for rule in rules]
    steps = " ".join(f"({' | '.join(names[at : at + 20])})" for at in range(0, len(names), 20))
    shared = ["name ::= [a-z] [a-z0-9_]*", 'number ::= "-"? [0-9]+ ("." [0-9]+)?', 'ws ::= " "?']
    return {"grammar": "\n".join([f"root ::= {steps}", *rules, *shared])}


def _schema(size: int, serial: int) -> Json:
    """A record of records, with the keywords that real schemas use most."""

    def part(at: int) -> Json:
        fields = {
            "name": {
                "type": "string",
                "maxLength": 40 + at % 50,
                "description": "What people call this part.",
            },
            "code": {"type": "string", "pattern": rf"^P{at}-\d{{4}}$"},
            "count": {"type": "integer", "minimum": 0, "maximum": 1000 + at},
            "state": {
                "enum": ["new", "used", f"lot-{serial}-{at}"],
                "description": "Its condition on arrival.",
            },
            "tags": {"type": "array", "items": {"type": "string"}, "description": "Words to find it by."},
        }
        return {"type": "object", "properties": fields, "required": ["name", "count"]}

    parts = {f"part{at}": part(at) for at in range(size // (len(orjson.dumps(part(999))) + 10))}
    return {"json_schema": {"type": "object", "properties": parts, "required": list(parts)[:10]}}


async def _no_backend(path: str, body: Json) -> Json:
    raise Broken(f"a check asked the backend for {path}, which these constraints should not need")
