import socket
import time
from urllib.parse import urlsplit

import psutil

from gateway.cli.serving import memory
from tests.support.answers import read
from tests.support.served import Served, until

MIB = 2**20
QUIET = 0.3
UNFINISHED = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"


class Hasty(Served):
    program = (
        "-c",
        f"from gateway.cli.serving import memory; memory.QUIET_SECONDS = {QUIET}; import gateway.__main__",
    )


def test_the_memory_of_a_burst_is_kept_under_load_and_then_given_back():
    assert 2 * memory.QUIET_SECONDS < 60, "outside this test too, it comes back within a minute"
    with Hasty({"models": {"chat": {"urls": ["http://127.0.0.1:1"]}}}) as served:
        process, url = psutil.Process(served.process.pid), urlsplit(served.url)
        before = process.memory_info().rss
        with socket.create_connection((url.hostname, url.port)) as in_flight:
            in_flight.sendall(UNFINISHED)
            burst = served.post("/v1/embeddings", {"model": "absent", "input": ["x" * 1000] * 20_000})
            assert burst.is_error and read(burst).code == "model_not_found"  # so it was read whole
            time.sleep(5 * QUIET)
            assert process.memory_info().rss > before + 30 * MIB
        until(lambda: process.memory_info().rss < before + 10 * MIB)
