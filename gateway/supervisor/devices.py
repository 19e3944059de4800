"""What a llama-server build and this machine offer: flags, devices and memory."""

import asyncio
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from gateway.core.errors import Code, GatewayError
from gateway.policy.place import HOST
from gateway.supervisor.process import child_environment

_DEVICE = re.compile(r"^\s*(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    total: int
    free: int


def parse_devices(listing: str) -> list[Device]:
    """Accelerators with no memory of their own, such as BLAS, are left out."""
    return [
        Device(name, description, int(total) * 2**20, int(free) * 2**20)
        for name, description, total, free in _DEVICE.findall(listing)
        if int(total) and name != HOST
    ]


async def list_devices(server: Path) -> list[Device]:
    return parse_devices(await _output(server, "--list-devices"))


async def read_help(server: Path) -> str:
    """conda-forge's builds all call themselves b1, so features are read from the help text."""
    return await _output(server, "--help")


def host_memory() -> Device:
    memory = psutil.virtual_memory()
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    total = min(memory.total, int(limit)) if limit.isdigit() else memory.total
    return Device(HOST, "system memory", total, min(memory.available, total))


async def _output(server: Path, flag: str) -> str:
    def run() -> bytes:
        return subprocess.run([server, flag], capture_output=True, env=child_environment(), timeout=60).stdout

    try:
        return (await asyncio.to_thread(run)).decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GatewayError(Code.MODEL_UNAVAILABLE, f"cannot run {server}: {error}") from None
