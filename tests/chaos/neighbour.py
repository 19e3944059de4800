"""The soak with a hostile neighbour: one key sends what is legal but costly, and another is timed."""

import asyncio
import contextlib
import gzip
import json
import multiprocessing
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from gateway.checks.sandbox import worker
from tests.chaos.cases import CHAT
from tests.chaos.traffic import SCHEMA
from tests.support.answers import chat
from tests.support.models.puppet import puppet_model
from tests.support.served import Served

MEMORY_BOUND = 1536 * 2**20  # as docs/reference/limits.md states it, for the gateway with its checks
DELAY_BOUND = 0.25
VISITS_A_SECOND = 10
LINES = r'root ::= ([^\n]+ "\n"?)+ "\nEND"'
# On one line, since the grammar lets a new round begin at each of a line's characters.
POEM = "".join(f"This is verse {at} of a poem that goes on and on. " for at in range(96)) + "HALT here\nEND"
KEYS = [{"name": name, "key": f"{name}-key", "admin": name == "good"} for name in ("good", "hostile")]


@dataclass
class Report:
    delays: list = field(default_factory=list)  # added to each of the good key's requests, in order of size
    hostile: Counter = field(default_factory=Counter)
    memory: int = 0
    restarts: int = 0
    failures: list = field(default_factory=list)

    def delay(self, share):
        return self.delays[int(share * (len(self.delays) - 1))]

    def __str__(self):
        shares = {"median": 0.5, "p99": 0.99, "most": 1}
        rows = {
            "good": f"{len(self.delays)} requests",
            "added delay": ", ".join(f"{name} {self.delay(at) * 1e3:.0f} ms" for name, at in shares.items()),
            "hostile": ", ".join(f"{kind} {n}" for kind, n in sorted(self.hostile.items())),
            "memory": f"{self.memory >> 20} MiB of {MEMORY_BOUND >> 20}",
            "restarts": self.restarts,
            "failures": self.failures[:20],
        }
        return "\n".join(f"{title:12}{row}" for title, row in rows.items())


def bearer(name):
    return {"Authorization": f"Bearer {name}-key"}


def letters(messages):
    return [{"role": ("user", "assistant")[at % 2], "content": "a"} for at in range(messages)]


def slow_schema(serial, size=900):
    """Its patterns all differ, so that its check takes about half a second at the default size."""
    patterns = (f"^[a-f]{{2}}-{serial}-{at}-(x|y[0-9]+)$" for at in range(size))
    properties = {f"p{at}": {"type": "string", "pattern": each} for at, each in enumerate(patterns)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def packed(text="word ", size=62_000_000):
    """A chat that is legal, and about 90 KB on the wire."""
    return gzip.compress(json.dumps(chat(text.ljust(size, "x")), ensure_ascii=False).encode(), 6)


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def soak_with_neighbour(seconds, timed=True):
    """Without `timed`, the delay is reported and not judged."""
    models = {
        "chat": puppet_model(POEM, context=8192, slots=4, preload=True),
        "forgetful": puppet_model(context=4096, overflow="truncate", preload=True),
        "painter": puppet_model(['{"color": "red"}'], preload=True),
    }
    report = Report()
    with (
        Served({"models": models, "api_keys": KEYS}, key="good-key") as served,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
    ):
        ready = elsewhere.submit(_costly_requests)
        quiet = asyncio.run(_visit(served, min(seconds / 4, 4), report))
        hostile = elsewhere.submit(_be_hostile, served.url, ready.result(), seconds)
        loaded = asyncio.run(_visit(served, seconds, report))
        report.hostile = hostile.result()
        report.restarts = int(served.metric("backend_restarts_total"))
    report.delays = sorted(each - median(quiet[kind]) for kind in loaded for each in loaded[kind])
    claims = {
        "a backend restarted": report.restarts,
        "too much memory": report.memory > MEMORY_BOUND,
        "too much delay": timed and report.delay(0.99) > DELAY_BOUND,
        "a bad answer to the neighbour": any(re.search(" (5..|stop)$", kind) for kind in report.hostile),
    }
    report.failures += [claim for claim, broken in claims.items() if broken]
    return report


async def _visit(served, seconds, report):
    """The seconds that each request took, by kind. They keep to a timetable, so a stall hides none.

    Each takes two tokens. Longer answers would fill the backend, and the delay would be their own doing.
    """
    taken, gateway = defaultdict(list), psutil.Process(served.process.pid)
    kinds = {
        "plain": lambda _: chat(max_tokens=2),
        "stream": lambda _: chat(max_tokens=2, stream=True),
        "known schema": lambda _: chat(model="painter", json_schema=SCHEMA),
        "new schema": lambda at: chat(model="painter", json_schema=SCHEMA | {"title": f"{seconds} {at}"}),
        "large": lambda _: chat(max_tokens=2, metadata={"padding": "x" * 300_000}),
    }

    async def ask(kind, body):
        began = time.monotonic()
        async with http.post(CHAT, json=body) as response:
            text = await response.text()
        taken[kind].append(time.monotonic() - began)
        finish = "stop" if "schema" in kind else "length"  # one that stops has been verified
        if not re.search(f'"finish_reason": ?"{finish}"', text):
            report.failures.append(f"{kind}: {response.status} {text[-300:]}")

    async with (
        aiohttp.ClientSession(served.url, headers=bearer("good")) as http,
        asyncio.TaskGroup() as tasks,
    ):
        began = time.monotonic()
        for at in range(int(seconds * VISITS_A_SECOND)):
            await asyncio.sleep(began + at / VISITS_A_SECOND - time.monotonic())
            kind = list(kinds)[at % len(kinds)]
            tasks.create_task(ask(kind, kinds[kind](at)))
            if at % VISITS_A_SECOND == 0:
                report.memory = max(report.memory, peak_memory(gateway.pid) + _memory_of_checks(gateway))
    return taken


def _memory_of_checks(gateway):
    total = 0
    for child in gateway.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss if worker.__name__ in child.cmdline() else 0
    return total


def _costly_requests():
    """By kind: how many clients send it, its path, its body and how long they wait for an answer."""
    plain = {
        "grammar": (1, CHAT, chat(grammar=LINES, stop="HALT"), None),
        "messages": (1, CHAT, chat(messages=letters(26_001)), None),
        "abandoned messages": (2, "/apply-template", chat(messages=letters(2_001)), 0.5),
        "truncated messages": (1, CHAT, chat(messages=letters(4_001), model="forgetful"), None),
        "schema": (16, "/grammar", {"json_schema": slow_schema("SERIAL")}, None),
    }
    encoded = {
        kind: (n, path, json.dumps(body).encode(), wait) for kind, (n, path, body, wait) in plain.items()
    }
    return encoded | {"body": (5, CHAT, packed(), None)}


def _be_hostile(url, requests, seconds):
    outcomes, serials = Counter(), count()

    async def keep_sending(http, kind, path, body, patience):
        headers = {"Content-Encoding": "gzip"} if kind == "body" else {}
        while True:
            data = body.replace(b"SERIAL", b"%d" % next(serials))
            try:
                async with asyncio.timeout(patience), http.post(path, data=data, headers=headers) as response:
                    text = await response.text()
                finished = kind == "grammar" and '"finish_reason":"stop"' in text
                outcomes[f"{kind} {'stop' if finished else response.status}"] += 1
            except TimeoutError:
                outcomes[f"{kind} left"] += 1

    async def run():
        async with aiohttp.ClientSession(url, headers=bearer("hostile")) as http:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                    for kind, (clients, *request) in requests.items():
                        for _ in range(clients):
                            tasks.create_task(keep_sending(http, kind, *request))

    asyncio.run(run())
    return outcomes
