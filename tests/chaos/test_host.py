"""A host in trouble: a log that takes nothing, and too few descriptors."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter

import aiohttp
import pytest

from tests.chaos.cases import CHAT
from tests.support.answers import chat
from tests.support.scripted import Scripted, eventually, text, whole
from tests.support.served import Served

FEW_DESCRIPTORS = (
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
    "runpy.run_module('gateway', run_name='__main__')"
)


async def config_for(backend, aiohttp_server):
    return {"models": {"chat": {"urls": [str((await aiohttp_server(backend.app)).make_url(""))]}}}


@contextlib.asynccontextmanager
async def logging_to(descriptor, config, folder, redirections=""):
    """A client of the real command, which must then stop at SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "gateway.yaml").write_text(json.dumps(config | {"port": port}))
    command = [sys.executable, "-m", "gateway", "serve", "--config", folder / "gateway.yaml"]
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *command]
    process = subprocess.Popen(command, stdout=descriptor, stderr=descriptor)
    os.close(descriptor)

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        await eventually(listens)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", timeout=aiohttp.ClientTimeout(20)
        ) as http:
            yield http
        process.terminate()
        assert await asyncio.to_thread(process.wait, 20) == 0
    finally:
        process.kill()
        process.wait()


async def dropped(http):
    scraped = await (await http.get("/metrics")).text()
    return re.search(r"^llama_gateway_log_lines_dropped_total [1-9]", scraped, re.M)


async def log_until_some_is_dropped(http):
    for _ in range(100):
        for _ in range(200):
            async with http.get("/absent", headers={"X-Request-Id": "x" * 64}) as response:
                assert response.status == 404
        if await dropped(http):
            return
    pytest.fail("no line was dropped")


async def test_closed_standard_streams_harm_no_request(aiohttp_server, tmp_path):
    config = await config_for(Scripted(whole("fine")), aiohttp_server)
    async with logging_to(os.open(os.devnull, os.O_WRONLY), config, tmp_path, "<&- >&- 2>&-") as http:
        assert "fine" in await (await http.post(CHAT, json=chat())).text()


@pytest.mark.parametrize("log", ["closed pipe", "full disk", "unread pipe"])
async def test_a_log_that_takes_nothing_harms_no_request(aiohttp_server, tmp_path, log):
    config = await config_for(Scripted(whole("fine")), aiohttp_server)
    with contextlib.ExitStack() as stack:
        if log == "full disk":
            descriptor = os.open("/dev/full", os.O_WRONLY)
        else:
            reader, descriptor = os.pipe()
            stack.callback(os.close, reader)
        async with logging_to(descriptor, config, tmp_path) as http:
            if log == "closed pipe":
                assert (await http.get("/health")).status == 200
                stack.close()
            await log_until_some_is_dropped(http)
            for stream in (False, True):
                assert "fine" in await (await http.post(CHAT, json=chat(stream=stream))).text()


async def test_requests_beyond_the_descriptors_are_shed_and_the_rest_are_served(aiohttp_server):
    go = asyncio.Event()
    backend, outcomes = Scripted([*text("a"), go, *whole("b")], slots=1000), Counter()

    async def ask():
        async with http.post(CHAT, json=chat(stream=True)) as response:
            outcomes[response.status] += 1
            content = await response.read()
            assert content.endswith(b"[DONE]\n\n") if response.ok else response.headers["Retry-After"]

    served = Served(await config_for(backend, aiohttp_server))
    served.program = ("-c", FEW_DESCRIPTORS)
    with served, contextlib.ExitStack() as stack:
        async with aiohttp.ClientSession(served.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            asking = asyncio.gather(*(ask() for _ in range(400)))
            await eventually(lambda: outcomes.total() == 400 or asking.done())
            assert outcomes.keys() == {200, 503} and outcomes[200] > 50
            for _ in range(60):  # connections that say nothing make way too
                stack.enter_context(
                    socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])))
                )
            async with aiohttp.ClientSession(served.url) as other:
                assert (await other.get("/health")).status == 200
            go.set()
            await asking
            assert (await http.post("/grammar", json={"json_schema": {"type": "null"}})).status == 200
