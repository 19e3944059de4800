"""`llama-gateway status`: a running gateway as tables."""

import time
from collections.abc import Iterator

from gateway.cli.remote import Remote
from gateway.cli.tables import indented_json, printable, table
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.types import Json
from gateway.placement.advice import slow_engine


async def show(settings: Settings, url: str | None, as_json: bool) -> int:
    status = await Remote.of(settings, url).ask("/status")
    print(indented_json(status) if as_json else render(status))
    return 0


def render(status: Json) -> str:
    models = status["models"]
    state = "draining" if status["draining"] else "ready" if status["ready"] else "not ready"
    summary = (f"{status['role']}, {state}", *map(printable, "\n".join(_cautions(status)).splitlines()))
    loads = [(m["name"], m["kind"], _state(m), m["context"], _slots(m), m["queued"]) for m in models]
    speeds = [(m["name"], m["engine"], m["speculation"], *_speeds(m)) for m in models if _has_run(m)]
    replicas = [_replica(each) for model in models for each in model["replicas"]]
    devices = [
        (d["name"], format_size(d["reserved"]), format_size(d["usable"]), d["description"])
        for d in status["devices"]
    ]
    parts = [
        "\n".join(summary),
        table(("MODEL", "KIND", "STATE", "CONTEXT", "SLOTS", "QUEUED"), loads),
        table(("MODEL", "ENGINE", "SPECULATION", "READS", "WRITES"), speeds),
        table(("REPLICA", "STATE", "PID", "SLOTS", "RESTARTS", "DEVICES", "HELD BY"), replicas),
        table(("DEVICE", "RESERVED", "USABLE", "DESCRIPTION"), devices),
        table(("NODE", "STATE", "BUSY"), [(n["url"], n["state"], n["busy"]) for n in status["nodes"]]),
        table(("WHEN", "EVENT", "MODEL", "REASON", "MESSAGE"), [*map(_event, status["events"][:10])]),
        *(model["error"] for model in models),
    ]
    return "\n\n".join(filter(None, parts))


def _cautions(status: Json) -> Iterator[str]:
    if fault := status["config_error"]:
        yield f"The config on disk is faulty, so the last good one is in use: {fault}"
    if fault := status["state_error"]:
        yield f"Usage cannot be written, so this gateway counts alone: {fault}"
    for engine in status["engines"]:
        if engine["advice"]:
            yield slow_engine(engine["name"], engine["advice"])
    for model in status["models"]:
        if fault := model["change_error"]:
            yield f"A change to {model['name']} was refused, so it runs as before: {fault}"
        if (note := model["cache_note"]) and not model["base"]:
            yield f"Prompt cache of {model['name']}: {note}"
    if not (caller := status["caller"])["admin"]:
        yield f"`{caller['name']}` is no admin, and sees only its own models, slots and refusals."


def _state(model: Json) -> str:
    if base := model["base"]:
        return f"variant of {base}"
    if model["changing"]:
        return "trying a change"
    loading = any(replica["state"] == "starting" for replica in model["replicas"])
    return (
        "loaded" if model["loaded"] else "loading" if loading else "failed" if model["error"] else "unloaded"
    )


def _has_run(model: Json) -> bool:
    return not model["base"] and bool(model["engine"] or any(model["speeds"].values()))


def _speeds(model: Json) -> list[str | None]:
    return [rate and f"{rate:,.1f} tok/s" for rate in map(model["speeds"].get, ("reading", "writing"))]


def _replica(replica: Json) -> tuple[object, ...]:
    held, devices = replica["holders"], memory(replica["memory"], replica["spilled"])
    holders = ", ".join(f"{key} ({held[key]})" for key in sorted(held, key=lambda key: -held[key]))
    process = replica["id"], replica["state"], replica["pid"]
    return *process, _slots(replica), replica["restarts"], devices, holders


def _event(event: Json) -> tuple[object, ...]:
    when = time.strftime("%X", time.localtime(event["time"]))
    return when, event["topic"], event["model"], event["reason"], event["message"][:100]


def _slots(holder: Json) -> str:
    return f"{holder['busy']}/{holder['slots']}"


def memory(shares: dict[str, int], spilled: str | None) -> str:
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in shares.items())
    return f"{sizes} (spilled to the CPU: {spilled})" if spilled else sizes
