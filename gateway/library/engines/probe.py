"""Runs an engine briefly, to learn whether it works here and what it offers."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gateway.backend.process import output_of
from gateway.core.errors import GatewayError
from gateway.core.model import Engine
from gateway.core.types import Json
from gateway.library.failure import unavailable

_DEVICE = re.compile(r"^\s*(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
Env = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    total: int
    free: int
    bus: str = ""  # empty if unknown
    integrated: bool = False

    @property
    def driver(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def unified(self) -> bool:
        """Whether its memory is the host's. Metal does not call itself integrated."""
        return self.integrated or self.driver in ("MTL", "Metal")


async def help_text(server: Path, name: str) -> str:
    """Raises unless the server runs on this machine and is new enough."""
    try:
        text = await output_of([server, "--help"], (), errors=True)
    except GatewayError as error:
        text = error.message
    if "--ctx-size" not in text:
        last_words = text.strip().rpartition("\n")[2][-300:] or "it prints no help"
        raise unavailable(f"{name} does not run on this machine, or is not a llama-server ({last_words}).")
    refuse_if_old(text, name)
    return text


def refuse_if_old(help_text: str, name: str) -> None:
    """A wrapper script may print no help at all, and passes."""
    if "--ctx-size" in help_text and not re.search(r"--fit\b", help_text):
        raise unavailable(
            f"{name} is too old for this gateway, which needs a llama.cpp of 2026 or later. "
            "Run `llama-gateway engine install`, with no `llama_build` or `llama_server` in the config."
        )


async def list_devices(server: Path, env: Env = ()) -> list[Device]:
    """The GPUs. Accelerators with no memory of their own, such as BLAS, are left out."""
    listing = await output_of([server, "--list-devices"], env)
    return [
        Device(name, description, int(total) * 2**20, int(free) * 2**20)
        for name, description, total, free in _DEVICE.findall(listing)
        if int(total) and name != "CPU"
    ]


async def ask_library(engine: Engine, env: Env = ()) -> tuple[list[str], dict[str, Json]]:
    """The features that its CPU backend uses, and the fields of each `Device` that no listing has.

    Both are empty for a statically linked server, or one behind a wrapper.
    """
    script, backends = Path(__file__).with_name("ggml_report.py"), engine.server.resolve().parent
    if engine.library:
        with suppress(GatewayError, ValueError, IndexError):
            printed = await output_of([sys.executable, "-IS", script, engine.library, backends], env)
            system, devices = json.loads(printed.splitlines()[-1])
            section = re.search(r"\bCPU : ((?:\w+ = [^|]*\| )*)", system)
            return re.findall(r"(\w+) = 1 ", section[1] if section else ""), devices
    return [], {}
