"""A llama-server with no gateway in front, to see what it really does."""

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from gateway.checks.sandbox.libllama import accepts
from gateway.library.store import Store

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
BUILDS = (None, 9222)  # None is the default engine, which tests/run builds from the newest source


class Refused(Exception):
    """The server answered with an error."""


@dataclass(frozen=True)
class BareServer:
    port: int
    library: Path

    def ask(self, path: str, body: dict[str, Any] | None = None, timeout: float = 240) -> Any:
        """Raises OSError if the server dies or hangs."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            answer = json.loads(connection.getresponse().read().decode(errors="replace"))
        finally:
            connection.close()
        if "error" in answer:
            raise Refused(answer["error"]["message"])
        return answer

    def compile(self, schema: Any) -> str:
        """The grammar for a schema, once the server has sampled a token under it."""
        answer = self.ask(
            "/completion", {"prompt": "JSON:", "json_schema": schema, "n_predict": 1}, timeout=30
        )
        return str(answer["generation_settings"]["grammar"])

    def enforces(self, grammar: str) -> bool:
        """Build 9222 reports a grammar even when it could not parse it, and generates without."""
        return accepts(self.library, grammar)


@contextmanager
def bare_server(build: int | None, *args: str) -> Iterator[BareServer]:
    engine, model = asyncio.run(Store().engine(build)), asyncio.run(Store().fetch(MODEL))
    assert engine.library
    with socket.create_server(("127.0.0.1", 0)) as spare:
        server = BareServer(spare.getsockname()[1], engine.library)
    command = [engine.server, "-m", model, "--port", str(server.port), "-c", "1024", "-np", "1", "-t", "1"]
    capped = ["sh", "-c", 'ulimit -v 5000000; exec "$@"', "sh", *command, *args]
    with subprocess.Popen(capped, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_until_ready(server, process)
            yield server
        finally:
            process.kill()


def _wait_until_ready(server: BareServer, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(OSError, Refused):
            server.ask("/health")
            return
        time.sleep(0.05)
    raise RuntimeError(f"llama-server exited with status {process.returncode}")
