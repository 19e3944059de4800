"""`llama-gateway status`: a running gateway as tables."""

import time
from collections.abc import Iterator

import orjson

from gateway.cli.remote import Remote
from gateway.cli.tables import printable, table
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.types import Json
from gateway.placement.advice import slow_engine


async def show(settings: Settings, url: str | None, as_json: bool) -> int:
    status = await Remote.of(settings, url).ask("/status")
    print(orjson.dumps(status, option=orjson.OPT_INDENT_2).decode() if as_json else render(status))
    return 0


def render(status: Json) -> str:
    models = status["models"]
    state = "draining" if status["draining"] else "ready" if status["ready"] else "not ready"
    parts = [
        "\n".join((f"{status['role']}, {state}", *map(printable, "\n".join(_cautions(status)).splitlines()))),
        table(
            ("MODEL", "KIND", "STATE", "CONTEXT", "SLOTS", "QUEUED"),
            [(m["name"], m["kind"], _state(m), m["context"], _slots(m), m["queued"]) for m in models],
        ),
        table(
            ("MODEL", "ENGINE", "SPECULATION", "READS", "WRITES"),
            [(m["name"], m["engine"], m["speculation"], *_speeds(m)) for m in models if _has_run(m)],
        ),
        table(
            ("REPLICA", "STATE", "PID", "SLOTS", "RESTARTS", "DEVICES", "HELD BY"),
            [
                (r["id"], r["state"], r["pid"], _slots(r), r["restarts"], _memory(r), _holders(r))
                for model in models
                for r in model["replicas"]
            ],
        ),
        table(
            ("DEVICE", "RESERVED", "USABLE", "DESCRIPTION"),
            [
                (d["name"], format_size(d["reserved"]), format_size(d["usable"]), d["description"])
                for d in status["devices"]
            ],
        ),
        table(("NODE", "STATE", "BUSY"), [(n["url"], n["state"], n["busy"]) for n in status["nodes"]]),
        table(
            ("WHEN", "EVENT", "MODEL", "REASON", "MESSAGE"),
            [
                (
                    time.strftime("%X", time.localtime(e["time"])),
                    e["topic"],
                    e["model"],
                    e["reason"],
                    e["message"][:100],
                )
                for e in status["events"][:10]
            ],
        ),
        *(model["error"] for model in models),
    ]
    return "\n\n".join(filter(None, parts))


def _cautions(status: Json) -> Iterator[str]:
    """A gateway of the first release says none of this."""
    if fault := status.get("config_error"):
        yield f"The config on disk is faulty, so the last good one is in use: {fault}"
    if fault := status.get("state_error"):
        yield f"Usage cannot be written, so this gateway counts alone: {fault}"
    for engine in status.get("engines", ()):
        if engine["advice"]:
            yield slow_engine(engine["name"], engine["advice"])
    for model in status["models"]:
        if fault := model.get("change_error"):
            yield f"A change to {model['name']} was refused, so it runs as before: {fault}"
        if (note := model.get("cache_note")) and not model.get("base"):
            yield f"Prompt cache of {model['name']}: {note}"
    if (caller := status.get("caller")) and not caller["admin"]:
        yield f"`{caller['name']}` is no admin, and sees only its own models, slots and refusals."


def _state(model: Json) -> str:
    if base := model.get("base"):
        return f"variant of {base}"
    if model.get("changing"):
        return "trying a change"
    loading = any(replica["state"] == "starting" for replica in model["replicas"])
    return (
        "loaded" if model["loaded"] else "loading" if loading else "failed" if model["error"] else "unloaded"
    )


def _has_run(model: Json) -> bool:
    return not model.get("base") and bool(model.get("engine") or any(model.get("speeds", {}).values()))


def _speeds(model: Json) -> list[str | None]:
    return [rate and f"{rate:,.1f} tok/s" for rate in map(model["speeds"].get, ("reading", "writing"))]


def _holders(replica: Json) -> str:
    held = replica.get("holders", {})  # a gateway of the first release does not say
    return ", ".join(f"{key} ({held[key]})" for key in sorted(held, key=lambda key: -held[key]))


def _slots(holder: Json) -> str:
    return f"{holder['busy']}/{holder['slots']}"


def _memory(replica: Json) -> str:
    return memory(replica["memory"], replica.get("spilled"))


def memory(shares: dict[str, int], spilled: str | None) -> str:
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in shares.items())
    return f"{sizes} (spilled to the CPU: {spilled})" if spilled else sizes
