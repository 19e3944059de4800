"""The machine's memory, and the llama-server builds that reach it. Each card is counted once."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import structlog

from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.core.status import EngineStatus
from gateway.library.engines.advice import assess
from gateway.library.engines.probe import Device, Env, list_devices
from gateway.library.store import Store
from gateway.placement.devices import Build, host_memory, is_scalar
from gateway.placement.place import HOST, Shares

log = structlog.get_logger()
OVERHEAD = 512 << 20  # what a driver may take for each process, which no log shows
_NOISE = 256 << 20


class Hardware:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._surveys: dict[tuple[Engine, Env], asyncio.Task[Build]] = {}
        self.engines: dict[Engine, EngineStatus] = {}
        self._names: dict[Build, dict[str, str]] = {}
        self.devices: dict[str, Device] = {}  # under the name that the first build to list each gave it
        self._free: Shares = {}  # as last read, if our backends' buffers were freed
        self._steady: Shares = {}  # the same, without the ups and downs that are not worth a new plan
        self.revision = 0  # counts the changes to that

    async def build(self, choice: EngineChoice, env: Env, on_progress: OnProgress | None) -> Build:
        return await self.survey(await self._store.engine(choice, on_progress), env, choice)

    async def survey(self, engine: Engine, env: Env, choice: EngineChoice) -> Build:
        survey = self._surveys.get((engine, env))
        if survey is None or (survey.done() and survey.exception()):
            survey = self._surveys[engine, env] = asyncio.create_task(self._survey(engine, env, choice))
        return await asyncio.shield(survey)

    def shares(self, build: Build, sizes: Mapping[str, int]) -> Shares:
        """From a build's names for devices to ours, with the host last. Other names are left out."""
        total: Counter[str] = Counter()
        for theirs, size in sizes.items():
            if size and theirs in self._names[build]:
                total[self.name(build, theirs)] += size
        return dict(total) | {HOST: sizes.get(HOST, 0)}

    def name(self, build: Build, theirs: str) -> str:
        return self._names[build][theirs]

    @property
    def gpus(self) -> set[str]:
        """Those that a model gets without asking for them."""
        return {names[gpu.name] for build, names in self._names.items() for gpu in build.gpus}

    @property
    def unified(self) -> frozenset[str]:
        return frozenset(name for name, device in self.devices.items() if device.unified)

    def usable(self, caps: Mapping[str, int]) -> Shares:
        """For starting a process now. `memory:` in the config overrides what was measured."""
        return _capped(self._free, caps)

    def room(self, caps: Mapping[str, int]) -> Shares:
        """For planning."""
        return _capped(self._steady, caps)

    async def read_free(self) -> Shares:
        listed: Shares = {}
        for build, names in list(self._names.items()):
            if set(names.values()) - listed.keys():
                with suppress(GatewayError):
                    for device in await list_devices(build.engine.server, build.env):
                        listed.setdefault(names.get(device.name, ""), device.free)
        return {name: free for name, free in listed.items() if name}

    def correct(self, listed: Mapping[str, int], ours: Iterable[Shares]) -> None:
        """Takes in a new reading: other programs come and go, and drivers take memory that no log shows."""
        held = list(ours)
        for name, free in listed.items():
            here = [shares[name] for shares in held if name in shares]
            free = self._free[name] = min(free + sum(here), self.devices[name].total)
            steady = min(max(self._steady[name], free), free + OVERHEAD * len(here))
            if abs(steady - self._steady[name]) > _NOISE:
                self._steady[name] = steady
                self.revision += 1

    def close(self) -> None:
        for survey in self._surveys.values():
            survey.cancel()

    async def _survey(self, engine: Engine, env: Env, choice: EngineChoice) -> Build:
        build = await Build.survey(engine, env)
        # A model's `env` may hide the GPUs on purpose.
        found = await assess(engine, lists_gpu=bool(build.devices or env), choice=choice)
        if engine not in self.engines or not env:
            self.engines[engine] = found
            if found.advice:
                log.warning("the engine is slower than it could be", engine=engine.name, advice=found.advice)
        build = replace(build, scalar=is_scalar(found.kernels))
        self._names[build] = {each.name: self._enter(build.first_listing(each)) for each in build.devices}
        self._enter(host_memory())
        return build

    def _enter(self, device: Device) -> str:
        """Our name for it. Another build, or CUDA_VISIBLE_DEVICES, may give one card's name to another."""
        for name, known in self.devices.items():
            alike = (known.name, known.description) == (device.name, device.description)
            if known.bus == device.bus if known.bus and device.bus else alike:
                return name
        name = (
            f"{device.name}@{device.bus or len(self.devices)}" if device.name in self.devices else device.name
        )
        self.devices[name] = device
        self._free[name] = self._steady[name] = device.free
        return name


def _capped(free: Shares, caps: Mapping[str, int]) -> Shares:
    by_name = {name.lower(): size for name, size in caps.items()}
    return {name: by_name.get(name.lower(), size) for name, size in free.items()}
