"""The llama-server build in use, and the memory that it can reach."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import structlog

from gateway.core.model import Engine, OnProgress
from gateway.policy.place import HOST
from gateway.store.gpu import detect_gpus
from gateway.store.store import Store
from gateway.supervisor.devices import Device, host_memory, list_devices, read_help

log = structlog.get_logger()


@dataclass(slots=True)
class Hardware:
    engine: Engine
    help: str
    devices: dict[str, Device]
    free: dict[str, int]  # with none of our backends loaded

    @classmethod
    async def survey(cls, store: Store, choice: Path | int, on_progress: OnProgress | None) -> "Hardware":
        engine = await store.engine(choice, on_progress)
        text, gpus = await asyncio.gather(read_help(engine.server), list_devices(engine.server))
        # The variant's name does not tell: a CPU build may include Vulkan, and any build may lack a driver.
        if not gpus and (present := detect_gpus()):
            log.warning(
                "a GPU goes unused: this llama-server lists no device, so models run on the CPU",
                gpus=sorted(map(str, present)),
                server=str(engine.server),
                fix="install the GPU's Vulkan or CUDA driver, or set `llama_server:` to a build for this GPU",
            )
        devices = {device.name: device for device in (*gpus, host_memory())}
        return cls(engine, text, devices, {name: device.free for name, device in devices.items()})

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(name for name in self.devices if name != HOST)

    def usable(self, caps: Mapping[str, int]) -> dict[str, int]:
        """`memory:` in the config overrides what was measured."""
        by_name = {name.lower(): size for name, size in caps.items()}
        return {name: by_name.get(name.lower(), free) for name, free in self.free.items()}

    def correct(self, listed: list[Device], ours: Mapping[str, int]) -> None:
        """Takes in a new reading: other programs come and go, and drivers take memory that no log shows."""
        for device in listed:
            if device.name in self.free:
                self.free[device.name] = min(device.free + ours.get(device.name, 0), device.total)
