"""A real Valkey server, from conda-forge."""

import asyncio
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from gateway.library import conda
from gateway.library.store import Store
from tests.support.served import until


@cache
def _program():
    prefix = Store().root / "tools" / "valkey"
    with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop
        thread.submit(asyncio.run, conda.install(["valkey-server"], prefix)).result()
    return prefix / "bin" / "valkey-server"


class Valkey:
    """A context manager. It may be entered again, and then has its port and its data as before."""

    def __init__(self, folder, args=("--appendonly", "yes")):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"
        self._args = [str(folder) if arg == "/data" else arg for arg in args]
        self._folder = folder

    def __enter__(self):
        command = [_program(), *self._args, "--bind", "127.0.0.1", "--port", str(self.port)]
        log = self._folder / "valkey.log"
        with log.open("w") as file:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=file)
        until(lambda: self.process.poll() is not None or "Ready to accept" in log.read_text())
        assert self.process.poll() is None, log.read_text()
        return self

    def __exit__(self, *exc):
        self.process.kill()
        self.process.wait()
