"""`llama-gateway check-gpu`: a gateway of its own on this machine's GPUs, held to the driver's figures."""

import os
import signal
from dataclasses import dataclass

import aiohttp
import orjson

from gateway.app import Gateway
from gateway.cli.plan import make_plan
from gateway.cli.serving.serve import private_gateway, private_settings
from gateway.config.load import STARTER, ConfigError
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.errors import Code, GatewayError
from gateway.core.status import ReplicaStatus, State
from gateway.core.types import Json
from gateway.library.bars import progress_bars
from gateway.library.store import Store
from gateway.placement.hardware import OVERHEAD, Hardware
from gateway.placement.place import Shares, on_gpus

TOLERANCE = 0.03
_ROUNDING = 4 << 20  # llama.cpp prints whole mebibytes
_ASK = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True}
_TOKENS = 1024  # so that even a fast GPU is still writing when the kill comes


async def check(settings: Settings, names: list[str]) -> int:
    given = settings.models[names[0]] if names else ModelSettings(source=STARTER)
    if not given.source:
        raise ConfigError(f"{names[0]} runs on servers elsewhere; name a model with a `source`")
    model = given.model_copy(update={"preload": False, "pinned": False, "aliases": (), "replicas": 1})
    store = Store()
    hardware = Hardware(store)
    with progress_bars() as on_progress:
        build = await hardware.build(settings.engine_of(model), tuple(model.env.items()), on_progress)
        found = ", ".join(f"{gpu.name} ({gpu.description}, {format_size(gpu.total)})" for gpu in build.gpus)
        if not _tell("install", bool(found), f"{build.engine.server} lists {found or 'no GPU'}"):
            return 1
        await store.fetch(given.source, on_progress)
    models = {"first": model, "second": model}
    if len(build.gpus) > 1:
        halves = ("--device", ",".join(gpu.name for gpu in build.gpus[:2]), "--tensor-split", "1,1")
        models["split"] = model.model_copy(update={"args": (*model.args, *halves)})
    own = private_settings(settings, models=models, max_loaded=1)
    planned = {each["name"]: each["memory"] for each in (await make_plan(own))["models"]}
    no_limit = aiohttp.ClientTimeout()
    async with private_gateway(own) as (gateway, url), aiohttp.ClientSession(url, timeout=no_limit) as client:
        trial = _Trial(gateway, client, hardware, await hardware.read_free(), planned)
        results = [await trial.load("load", "first"), await trial.load("swap", "second")]
        results += [await trial.load("split", "split")] if "split" in models else []
        results.append(await trial.kill_and_resume("first"))
    return 0 if all(results) else 1


@dataclass(frozen=True)
class _Trial:
    gateway: Gateway
    client: aiohttp.ClientSession
    hardware: Hardware
    free: Shares  # before any load
    planned: dict[str, Shares]

    async def load(self, step: str, name: str) -> bool:
        """The driver's figure includes its own overhead, and whatever an earlier model left behind."""
        body = _ASK | {"model": name, "max_tokens": 8}
        async with self.client.post("/v1/completions", json=body) as answer:
            if answer.status != 200:
                return _tell(step, False, await answer.text())
        taken, free = on_gpus(self._replica(name).memory), await self.hardware.read_free()
        enough = len(taken) >= (2 if step == "split" else 1)
        results = [enough or _tell(step, False, f"it runs on {list(taken) or 'the CPU'}")]
        for gpu, status in taken.items():
            plan, driver = self.planned[name].get(gpu, 0), self.free[gpu] - free[gpu]
            slack = status * TOLERANCE + _ROUNDING
            close = abs(plan - status) <= slack and -slack <= driver - status <= slack + 2 * OVERHEAD
            figures = f"plan {plan >> 20} MiB, status {status >> 20} MiB, driver {driver >> 20} MiB"
            results.append(_tell(step, close, f"{gpu}: {figures}"))
        return all(results)

    async def kill_and_resume(self, name: str) -> bool:
        body = _ASK | {"model": name, "max_tokens": _TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        events: list[Json] = []
        killed = None
        async with self.client.post("/v1/completions", json=body) as answer:
            async for line in answer.content:
                events += [orjson.loads(line[6:])] if line.startswith(b"data: {") else []
                if events and killed is None and (killed := self._replica(name).pid):
                    os.kill(killed, signal.SIGKILL)
        tokens = (events[-1].get("usage") or {}).get("completion_tokens") if events else None
        whole = tokens == _TOKENS and not any("error" in event for event in events)
        resumed = whole and self._replica(name).pid != killed
        detail = f"{tokens} tokens, across the kill of process {killed}" if resumed else str(events[-1:])
        return _tell("resume", resumed, detail)

    def _replica(self, name: str) -> ReplicaStatus:
        model = next(each for each in self.gateway.fleet.status().models if each.name == name)
        for replica in model.replicas:
            if replica.state is State.READY:
                return replica
        raise GatewayError(Code.MODEL_UNAVAILABLE, model.error or f"model '{name}' is not running")


def _tell(step: str, passed: bool, detail: str) -> bool:
    print(f"{'ok' if passed else 'FAILED':7}{step:9}{detail}", flush=True)
    return passed
