"""`llama-gateway status`: a running gateway as tables."""

import time
from collections.abc import Sequence

import orjson

from gateway.cli.remote import Remote
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.types import Json


async def show(settings: Settings, url: str | None, as_json: bool) -> int:
    status = await Remote.of(settings, url).ask("/status")
    print(orjson.dumps(status, option=orjson.OPT_INDENT_2).decode() if as_json else render(status))
    return 0


def render(status: Json) -> str:
    models = status["models"]
    state = "draining" if status["draining"] else "ready" if status["ready"] else "not ready"
    parts = [
        f"{status['role']}, {state}",
        _table(
            ("MODEL", "KIND", "STATE", "CONTEXT", "SLOTS", "QUEUED"),
            [(m["name"], m["kind"], _state(m), m["context"], _slots(m), m["queued"]) for m in models],
        ),
        _table(
            ("REPLICA", "STATE", "PID", "SLOTS", "RESTARTS", "DEVICES"),
            [
                (r["id"], r["state"], r["pid"], _slots(r), r["restarts"], _memory(r["memory"]))
                for model in models
                for r in model["replicas"]
            ],
        ),
        _table(
            ("DEVICE", "RESERVED", "USABLE", "DESCRIPTION"),
            [
                (d["name"], format_size(d["reserved"]), format_size(d["usable"]), d["description"])
                for d in status["devices"]
            ],
        ),
        _table(("NODE", "STATE", "BUSY"), [(n["url"], n["state"], n["busy"]) for n in status["nodes"]]),
        _table(
            ("WHEN", "EVENT", "MODEL", "REASON", "MESSAGE"),
            [
                (
                    time.strftime("%X", time.localtime(e["time"])),
                    e["topic"],
                    e["model"],
                    e["reason"],
                    _line(e["message"]),
                )
                for e in status["events"][:10]
            ],
        ),
        *(model["error"] for model in models),
    ]
    return "\n\n".join(filter(None, parts))


def _state(model: Json) -> str:
    loading = any(replica["state"] == "starting" for replica in model["replicas"])
    return (
        "loaded" if model["loaded"] else "loading" if loading else "failed" if model["error"] else "unloaded"
    )


def _line(message: str) -> str:
    """It may quote a client, who must not write control characters to this terminal."""
    return "".join(char if char.isprintable() else " " for char in message[:100])


def _slots(holder: Json) -> str:
    return f"{holder['busy']}/{holder['slots']}"


def _memory(shares: dict[str, int]) -> str:
    return ", ".join(f"{device} {format_size(size)}" for device, size in shares.items())


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [heads, *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""
