"""GPUs of any name and size for the real llama.cpp, which lists, fits, splits and fills them as its own.

They cannot show a driver's overhead, a real kernel's buffers, or speed.
"""

import asyncio
import hashlib
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil

from gateway.library.engines.locate import locate
from gateway.library.store import Store
from tests.support.models.puppet import cached_file

MIB = 2**20


@cache
def server() -> Path:
    with ThreadPoolExecutor(1) as pool:  # the caller may be inside an event loop
        return pool.submit(asyncio.run, Store().engine()).result().server


@cache
def _library() -> Path:
    source, folder = Path(__file__).with_name("pretend_gpu.c"), locate(server()).library.parent

    def compile_to(path):
        linked = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lggml-base", "-lggml-cpu"]
        subprocess.run(["cc", "-shared", "-fPIC", source, *linked, "-o", path], check=True)

    digest = hashlib.sha256(source.read_bytes() + bytes(folder)).hexdigest()[:16]
    return cached_file(f"pretend-gpu-{digest}.so", compile_to)


class Gpus:
    """`cards` is like "CUDA0:24000,Vulkan0:24100:twin,Vulkan1:48000:integrated", in MiB.

    A twin is the first card again, through another driver. Hollow cards keep no data and compute nothing.
    """

    def __init__(self, folder: Path, cards: str, hollow: bool = True) -> None:
        self._ledger = folder / "ledger"  # CARD.PID.NAME holds the bytes that a process took
        self._ledger.mkdir(exist_ok=True)
        self.env = {
            "LD_PRELOAD": str(_library()),
            "GGML_BACKEND_PATH": str(_library()),
            "PRETEND_GPUS": cards,
            "PRETEND_GPU_LEDGER": str(self._ledger),
        } | ({"PRETEND_GPU_HOLLOW": "1"} if hollow else {})

    def taken(self, pid: int | None = None) -> dict[str, int]:
        """By one process, or by all that live."""
        total = Counter()
        for file in self._ledger.iterdir():
            _, owner, name = file.name.split(".")
            if int(owner) == pid or (pid is None and psutil.pid_exists(int(owner))):
                total[name] += int(file.read_text() or 0)
        return dict(+total)

    def occupy(self, mebibytes: int, card: int = 0) -> None:
        """Plays another program."""
        (self._ledger / f"{card}.{os.getpid()}.other").write_text(str(mebibytes * MIB))
