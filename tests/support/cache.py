"""The tests' own cache of engines and models, which leaves the user's choice of engine alone.

Run as a program, it fills that cache. The newest llama.cpp is compiled once, and becomes the default there.
"""

import asyncio
import os
import socket
import subprocess
import sys
from functools import cache

from gateway.library.store import Store, default_root
from tests.support.served import CHAT, EMBED, RERANK

FOLDER = "llama-gateway-tests"


@cache
def use_own_cache():
    """For this process and its children. In place of the release site and registry they get a closed port."""
    if (parent := default_root().parent).name != FOLDER:
        os.environ["XDG_CACHE_HOME"] = str(parent / FOLDER)
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    os.environ["LLAMA_GATEWAY_RELEASES_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
    os.environ["LLAMA_GATEWAY_OLLAMA_REGISTRY"] = os.environ["LLAMA_GATEWAY_RELEASES_URL"]
    os.environ["OLLAMA_MODELS"] = str(default_root() / "no-ollama")
    return closed  # which stays bound, so that nothing else listens there


async def download():
    """Build 9222 under its number, and the starter models under their sources."""
    store = Store()
    models = {source: await store.fetch(source) for source in (CHAT, EMBED, RERANK)}
    return models | {9222: await store.engine(9222)}


if __name__ == "__main__":
    with use_own_cache(), subprocess.Popen([sys.executable, "-m", "gateway", "engine", "build"]) as build:
        asyncio.run(download())
    sys.exit(build.returncode)
