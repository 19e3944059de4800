"""What a llama-server build and this machine offer: flags, devices, memory and cores."""

import asyncio
import math
import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from gateway.backend.process import output_of
from gateway.config import flags
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Engine
from gateway.library.engines import probe
from gateway.library.engines.probe import Device, Env
from gateway.placement.ini import hidden_settings
from gateway.placement.place import HOST

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


@dataclass(frozen=True, slots=True)
class Build:
    """An engine's flags and devices under one environment, which decides what it sees."""

    engine: Engine
    env: Env
    flags: frozenset[str]
    devices: tuple[Device, ...]
    speculations: frozenset[str] = frozenset()  # that `--spec-type` takes
    scalar: bool = False  # it leaves the CPU's vector instructions unused

    @classmethod
    async def survey(cls, engine: Engine, env: Env) -> Self:
        """conda-forge's builds all call themselves b1, so features are read from the help text."""
        text, devices = await asyncio.gather(
            output_of([engine.server, "--help"], env, errors=True), probe.list_devices(engine.server, env)
        )
        if problem := hidden_settings(text):
            raise GatewayError(Code.MODEL_UNAVAILABLE, problem)
        probe.refuse_if_old(text, engine.name)
        _, known = await probe.ask_library(engine, env) if devices else ((), {})
        devices = [replace(each, **known.get(each.name, {})) for each in devices]
        kinds = ",".join(re.findall(r"^--spec-type +([\w,-]+)", text, re.MULTILINE))
        return cls(engine, env, flags.in_help(text), tuple(devices), frozenset(kinds.split(",")))

    @property
    def gpus(self) -> tuple[Device, ...]:
        """Those that llama.cpp would use: each card once, and an integrated one only for want of another."""
        cards = [each for each in self.devices if self.first_listing(each) is each]
        return tuple([each for each in cards if not each.integrated] or cards[:1])

    def first_listing(self, device: Device) -> Device:
        """The same card under the first driver that lists it. Without bus ids, the description must do."""

        def same(other: Device) -> bool:
            if device.bus and other.bus:
                return device.bus == other.bus
            listed_twice = other.driver != device.driver and other.description == device.description
            return other is device or listed_twice

        return next(filter(same, self.devices))


def is_scalar(kernels: Sequence[str]) -> bool:
    """Whether a build for x86 stops short of AVX. It reads prompts through BLAS, and writes slowly."""
    return bool(kernels) and platform.machine() == "x86_64" and not any("AVX" in each for each in kernels)


def host_memory() -> Device:
    memory = psutil.virtual_memory()
    files = "memory.max", "memory.high", "memory/memory.limit_in_bytes"
    total = min([memory.total, *(limit[0] for file in files for limit in _cgroup_limits(file))])
    return Device(HOST, "system memory", total, min(memory.available, total))


def host_cores() -> int:
    """The physical cores that this process may keep busy."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    limits += [math.ceil(quota[0] / quota[1]) for quota in _cgroup_limits("cpu.max") if len(quota) == 2]
    return min(limits)


def _cgroup_limits(name: str) -> list[list[int]]:
    """The numbers in that file of this process's cgroup and of each above it, where it has any."""
    own = re.search(r"^0::/([^.].*)$", _OWN_CGROUP.read_text() if _OWN_CGROUP.exists() else "", re.MULTILINE)
    folder = Path(own[1] if own else "")
    files = [file for each in (folder, *folder.parents) if (file := _CGROUP / each / name).exists()]
    limits = ([int(word) for word in file.read_text().split() if word.isdigit()] for file in files)
    return list(filter(None, limits))
