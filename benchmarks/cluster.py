"""A front over a simulated cluster: `python -m benchmarks.cluster [--nodes N] [--models M]`.

The front is the real command, and finds its nodes through the Kubernetes client. The nodes and the API server
are scripts on loopback. Every node offers every model, which is the most that a front can have to track, and
has four loaded: the popular one, which is on all nodes, and three others.
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import orjson
import psutil
import uvloop
from aiohttp import web

from gateway.backend.http import Endpoint
from gateway.cluster.node import Node, ReportReader
from gateway.cluster.table import RoutingTable
from gateway.core.model import Card, Kind
from gateway.core.status import ModelStatus, ReplicaStatus, State
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import marks

SLOTS = 8
PICKS = 10_000
STEADY_SECONDS = 30
POPULAR = "model-0"


def node_status(number: int, models: int) -> bytes:
    loaded = {0, *random.Random(number).sample(range(1, models), 3)}
    listed = []
    for model in range(models):
        name, up = f"model-{model}", model in loaded
        replica = ReplicaStatus(f"{name}/0", State.READY, SLOTS, 0, 100 + model, {"CUDA0": 6 << 30})
        card = Card("llama", Kind.CHAT, 131072, 128256, 4096, 8 * 10**9 + model, "Q4_K_M", 5 << 30, 131072)
        running = {"slots": SLOTS, "replicas": (replica,), "expires_in": 300.0} if up else {}
        listed.append(ModelStatus(name, (f"alias-{model}",), Kind.CHAT, up, 8192, card=card, **running))
    return orjson.dumps({"role": "node", "ready": True, "draining": False, "models": listed})


def roster_of(statuses: list[bytes]) -> RoutingTable:
    roster, reader = RoutingTable(), ReportReader()
    for number, status in enumerate(statuses):
        node = Node(url := f"http://node-{number}", Endpoint(url))
        node.listed = State.READY
        roster.add(node)
        roster.record(node, reader.read(status), {})
    return roster


def conversation(number: int) -> Demand:
    return Demand(0, marks=marks([b"conversation %d" % number]))


def measure_picks(roster: RoutingTable, share: float) -> str:
    """Picks for the popular model, with `share` of its slots in use."""
    offer, running, micros = roster.offers[POPULAR], deque(), []
    in_flight = int(share * SLOTS * len(roster.nodes))
    cpu = time.process_time()
    for number in range(in_flight + PICKS):
        demand = conversation(number)
        began = time.perf_counter()
        node = roster.pick(offer, demand)
        running.append((node, roster.claim(offer, node, 1)))
        micros.append((time.perf_counter() - began) * 1e6)
        if len(running) > in_flight:
            roster.release(offer, *running.popleft())
    cpu = (time.process_time() - cpu) / len(micros) * 1e6  # with the hashing of the prompt, and the release
    while running:
        roster.release(offer, *running.popleft())
    return f"{statistics.median(micros[-PICKS:]):.0f} µs median, {cpu:.0f} µs mean CPU time"


def measure_moves(statuses: list[bytes]) -> str:
    """How many conversations move when the last node joins."""
    homes = [
        [roster.pick(roster.offers[POPULAR], conversation(number)).url for number in range(PICKS)]
        for roster in (roster_of(statuses[:-1]), roster_of(statuses))
    ]
    moved = sum(before != after for before, after in zip(*homes, strict=True))
    return f"{moved / PICKS:.2%} (its fair share is {1 / len(statuses):.2%})"


@contextlib.asynccontextmanager
async def simulated(statuses: list[bytes]) -> AsyncIterator[str]:
    """Serves each node on a port of its own, and gives the URL of the API server that lists them."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in statuses]
    by_port = {each.getsockname()[1]: status for each, status in zip(listeners, statuses, strict=True)}
    slices = [
        {
            "metadata": {"name": str(port)},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": port}],
            "endpoints": [{"addresses": ["127.0.0.1"]}],
        }
        for port in by_port
    ]

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path == "/status":
            return web.Response(body=by_port[request.url.port])
        if request.method == "POST":
            return web.json_response({"data": [], "usage": {"prompt_tokens": 1}})
        if "watch" in request.query:
            await asyncio.sleep(int(request.query["timeoutSeconds"]))
            return web.Response()
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": slices})

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    for listener in listeners:
        await web.SockSite(runner, listener).start()
    try:
        yield f"http://127.0.0.1:{next(iter(by_port))}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def front_over(api_server: str) -> AsyncIterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as name:
        config, kubeconfig, log = (Path(name) / file for file in ("gateway.yaml", "kubeconfig", "log"))
        config.write_text("{port: 0, kubernetes: {service: nodes}, cluster_secret: simulated, state: .}")
        kubeconfig.write_text(
            "{current-context: it, contexts: [{name: it, context: {cluster: it}}], users: [], "
            f"clusters: [{{name: it, cluster: {{server: '{api_server}'}}}}]}}"
        )
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "gateway", "serve", "--config", config),
                env=os.environ | {"KUBECONFIG": str(kubeconfig)},
                stdout=output,
                stderr=output,
            )
        try:
            while not (listening := re.search(r'"url":"([^"]+)"', log.read_text())):
                if process.returncode is not None:
                    raise SystemExit(log.read_text())
                await asyncio.sleep(0.05)
            yield listening[1], psutil.Process(process.pid)
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()


async def measure_front(statuses: list[bytes], models: int) -> dict[str, str]:
    async with (
        simulated(statuses) as api_server,
        front_over(api_server) as (url, process),
        aiohttp.ClientSession(url) as http,
    ):

        async def get(path: str) -> tuple[int, bytes, float]:
            began = time.perf_counter()
            async with http.get(path) as response:
                return response.status, await response.read(), time.perf_counter() - began

        began = time.monotonic()
        async with asyncio.timeout(300):
            while (await get("/ready"))[0] != 200:
                await asyncio.sleep(0.1)
        figures = {"From listening to ready": f"{time.monotonic() - began:.1f} s"}
        for model in range(models):  # so that each has its series of metrics
            async with http.post("/tokenize", json={"model": f"model-{model}", "content": "a"}) as response:
                response.raise_for_status()

        used, peak = sum(process.cpu_times()[:2]), 0
        for _ in range(STEADY_SECONDS):
            await asyncio.sleep(1)
            peak = max(peak, process.memory_info().rss)
        share = (sum(process.cpu_times()[:2]) - used) / STEADY_SECONDS
        figures["Polling"] = f"{share:.0%} of a core"
        for path in ("/ready", "/status", "/metrics"):
            answers = []
            for _ in range(9):
                await asyncio.sleep(1)  # reports come in, so that nothing is served from a warm snapshot
                answers.append(await get(path))
                peak = max(peak, process.memory_info().rss)
            millis = min(seconds for *_, seconds in answers) * 1000
            figures[f"`GET {path}`, fastest of nine"] = (
                f"{millis:.0f} ms, {len(answers[0][1]) / 1024:,.0f} KiB"
            )
        nodes = orjson.loads((await get("/status"))[1])["nodes"]
        figures["Nodes ready at the end"] = f"{sum(node['state'] == 'ready' for node in nodes):,}"
        return figures | {"Memory of the front, highest RSS seen": f"{peak / 2**20:.0f} MiB"}


def main() -> None:
    parser = argparse.ArgumentParser(description="A front over a simulated cluster.")
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--models", type=int, default=200)
    size = parser.parse_args()
    if size.nodes < 2 or size.models < 4:
        parser.error("the simulation needs at least 2 nodes and 4 models")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 3 * size.nodes)), hard))

    statuses = [node_status(number, size.models) for number in range(size.nodes)]
    roster = roster_of(statuses)
    figures = {f"A pick, slots {share:.0%} used": measure_picks(roster, share) for share in (0, 0.9, 2)}
    figures["Conversations moved by a new node"] = measure_moves(statuses)
    figures |= uvloop.run(measure_front(statuses, size.models))
    print(f"| {size.nodes:,} nodes, {size.models} models | |\n|---|---|")
    for label, figure in figures.items():
        print(f"| {label} | {figure} |")


if __name__ == "__main__":
    main()
