"""`llama-gateway plan`: what `serve` would load where, on the devices as they are now."""

import contextlib
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from gateway.cli.library import with_added
from gateway.cli.status import memory
from gateway.cli.tables import indented_json, table
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.library.bars import progress_bars
from gateway.library.models.files import fetch_files
from gateway.library.store import Store
from gateway.node.catalog import Catalog
from gateway.node.entry import Entry
from gateway.node.scheduling.entities import Deployment, Replica
from gateway.node.scheduling.evict import find_room, why_no_room
from gateway.placement.place import HOST, Shares
from gateway.placement.plan import Plan


async def show(settings: Settings, names: Sequence[str], as_json: bool) -> int:
    report = await make_plan(settings, names)
    print(indented_json(report) if as_json else render(report))
    return 0


async def make_plan(settings: Settings, names: Collection[str] = ()) -> Json:
    """Of the named models, or of all. Either way, each is planned in the company of all."""
    settings = with_added(settings)
    names, settings = {*map(settings.base_of, names or settings.models)}, settings.without_variants()
    with tempfile.TemporaryDirectory() as scratch, progress_bars() as on_progress:
        store = Store(scratch=Path(scratch))
        catalog = Catalog(store, settings, lambda entry: None, exact=True)
        catalog.on_progress = on_progress
        catalog.configure(settings)
        for model in filter(lambda model: model.source, settings.models.values()):
            with contextlib.suppress(GatewayError):  # which comes again below, for its model
                await store.engine(settings.engine_of(model), on_progress)
                await fetch_files(store, model, on_progress)
        entries = {name: each for name, each in catalog.entries.items() if name in names or each.model.pinned}
        for name in entries:
            with contextlib.suppress(GatewayError):
                await catalog.prepared(name)
    usable, hardware = catalog.usable, catalog.hardware
    plans = [entry.plan for entry in entries.values() if entry.plan and entry.plan.layouts]
    pinned = [plan for plan in plans if plan.pinned]
    companies = (_load([*pinned, plan, *plans], usable, settings.max_loaded) for plan in plans)
    resident = ({replica.deployment.plan.name for replica in company} for company in companies)
    together = dict.fromkeys(
        tuple(name for name in entries if name in each) for each in resident if len(each) > 1
    )
    return {
        "models": [
            _describe(entry, pinned, usable, settings.max_loaded)
            for name, entry in entries.items()
            if name in names
        ],
        "together": list(together),
        "devices": [
            {"name": name, "description": device.description, "usable": usable[name]}
            for name, device in hardware.devices.items()
            if name in hardware.gpus or name == HOST or any(name in plan.layouts[0] for plan in plans)
        ],
    }


def _load(plans: Sequence[Plan], usable: Shares, max_loaded: int | None) -> list[Replica]:
    """The replicas that start if these models are asked for in turn, and none is evicted."""
    started: list[Replica] = []
    for plan in {plan.name: plan for plan in plans}.values():
        deployment = Deployment(plan, plan.layouts, plan.keep_alive)
        for index in range(plan.replicas):
            if shares := find_room(deployment, started, usable, max_loaded):
                deployment.replicas.append(replica := Replica(deployment, index, shares=shares))
                started.append(replica)
    return started


def _describe(entry: Entry, pinned: list[Plan], usable: Shares, max_loaded: int | None) -> Json:
    settings, plan = entry.model.settings, entry.plan
    described: Json = {"name": entry.model.name, "fits": entry.error is None}
    described |= {"context": entry.context or settings.context, "slots": settings.slots, "memory": {}}
    if plan is None or not entry.launches:
        return described | {"problem": entry.error.message if entry.error else None}
    started = _load([*pinned, plan], usable, max_loaded)
    own = [replica for replica in started if replica.deployment.plan is plan]
    shares = own[0].shares if own else plan.layouts[0]
    launch = entry.launch_on(shares)
    problem = None
    if not own:
        problem = why_no_room(Deployment(plan, plan.layouts, 0), started, usable)
    elif launch.spilled:
        problem = f"spills to the CPU, which is slower. {plan.advice}"
    if 0 < len(own) < plan.replicas:
        rest = f", and {problem}" if problem else f". {plan.advice}"
        problem = f"has room for {len(own)} of its {plan.replicas} replicas{rest}"
    return described | {
        "fits": bool(own),
        "slots": launch.slots,
        "memory": shares,
        "shared_kv": launch.shared_kv,
        "replicas": len(own),
        "placements": [replica.shares for replica in own],
        "spilled": launch.spilled,
        "problem": f"model '{plan.name}' {problem}" if problem else None,
    }


def render(report: Json) -> str:
    def row(model: Json) -> tuple[object, ...]:
        slots = f"{model['slots']}, sharing it" if model.get("shared_kv") else model["slots"]
        placements = model.get("placements") or [model["memory"]]
        where = "; ".join(memory(shares, model.get("spilled")) for shares in placements)
        unknown = model["problem"] and not model["memory"]  # its files or its engine could not be had
        fits = "yes" if model["fits"] else "unknown" if unknown else "no"
        return model["name"], fits, model["context"], slots, model.get("replicas"), where

    devices = [(each["name"], format_size(each["usable"]), each["description"]) for each in report["devices"]]
    together = [f"Resident together: {', '.join(names)}" for names in report["together"]]
    parts = [
        table(("MODEL", "FITS", "CONTEXT", "SLOTS", "REPLICAS", "MEMORY"), [*map(row, report["models"])]),
        table(("DEVICE", "USABLE", "DESCRIPTION"), devices),
        "\n".join(together),
        *(model["problem"] for model in report["models"]),
    ]
    return "\n\n".join(filter(None, parts))
