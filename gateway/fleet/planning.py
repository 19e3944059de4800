"""From a model's settings to how it is launched and what it needs."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gateway.config import flags
from gateway.config.settings import ModelSettings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Card, Kind, OnProgress
from gateway.fleet.hardware import Hardware
from gateway.policy.entities import Plan
from gateway.policy.place import HOST, default_context, estimate
from gateway.store.header import read_card
from gateway.store.store import Store
from gateway.supervisor.command import Launch

DEFAULT_SLOTS = 4


async def fetch_files(
    store: Store, settings: ModelSettings, on_progress: OnProgress | None
) -> tuple[Path, Path | None]:
    assert settings.source is not None
    file = await store.fetch(settings.source, on_progress)
    if settings.mmproj:
        return file, await store.fetch(settings.mmproj, on_progress, projector=True)
    return file, own_projector(store, settings)


def own_projector(store: Store, settings: ModelSettings) -> Path | None:
    wanted = not flags.has(settings.args, flags.NO_PROJECTOR)
    return store.own_projector(settings.source) if wanted and settings.source else None


async def card_of(file: Path, settings: ModelSettings) -> Card:
    card = await asyncio.to_thread(read_card, file)
    return replace(card, kind=settings.kind) if settings.kind else card


def plan_remote(name: str, settings: ModelSettings) -> Plan:
    return Plan(name, len(settings.urls), settings.lifetime, settings.preload)


def plan_local(
    name: str,
    settings: ModelSettings,
    files: tuple[Path, Path | None],
    card: Card,
    hardware: Hardware,
    usable: Mapping[str, int],
) -> tuple[Plan, Launch]:
    file, projector = files
    devices = _devices(name, settings, hardware)
    room = {device: usable[device] for device in devices}
    weights = replace(card, file_bytes=card.file_bytes + (projector.stat().st_size if projector else 0))
    slots = settings.slots or DEFAULT_SLOTS
    partial = flags.has(settings.args, flags.PARTIAL_OFFLOAD) and HOST not in devices
    context = settings.context or default_context(weights, slots, {HOST: usable[HOST]} if partial else room)
    if card.kind is not Kind.CHAT:
        context = min(context, card.trained_context)  # past its positions, an encoder dies
    need = estimate(weights, context, slots)
    if partial:  # how much stays off the GPU shows only once it has loaded
        need = min(need, max(room.values()))
    plan = Plan(name, settings.replicas, settings.lifetime, settings.preload, need, devices)
    return plan, Launch(
        name, hardware.engine, hardware.help, file, projector, card, context, slots, settings.args
    )


def _devices(name: str, settings: ModelSettings, hardware: Hardware) -> tuple[str, ...]:
    chosen = flags.value(settings.args, flags.DEVICE)
    if chosen == "none" or flags.value(settings.args, flags.GPU_LAYERS) == "0":
        return (HOST,)
    if chosen is None:
        return hardware.gpus or (HOST,)
    if unknown := set(chosen.split(",")) - set(hardware.gpus):
        found = ", ".join(hardware.gpus) or "none"
        message = f"model '{name}' asks for device {min(unknown)}, and llama-server lists: {found}"
        raise GatewayError(Code.MODEL_UNAVAILABLE, message)
    return tuple(chosen.split(","))
