"""`/requests`: why a recent request failed or was slow."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.visibility import visible_message
from gateway.api.routes.nodes import ask_node
from gateway.core.errors import Code, GatewayError
from gateway.core.model import name_key
from gateway.core.types import Json
from gateway.telemetry.observer import Record
from gateway.telemetry.recent import RecentRequests
from gateway.telemetry.summary import describe, status_of

DEFAULT_LIMIT, MAX_LIMIT = 100, 1000
FILTERS: dict[str, Callable[[Record, str], bool]] = {
    "id": lambda record, value: record.id == value,
    "key": lambda record, value: value in (record.key, record.identity),
    "model": lambda record, value: name_key(value) in map(name_key, (record.model, record.first_model)),
    "code": lambda record, value: record.outcome == value or (value == "error" and bool(record.error)),
    "status": lambda record, value: str(status_of(record)) == value,
}


def routes(recent: RecentRequests, of_nodes: bool) -> list[Route]:
    """With `of_nodes`, the backends keep records too."""
    listed, one = partial(_list, recent, of_nodes), partial(_one, recent, of_nodes)
    return [
        Route("GET", "/requests", listed, "Recent requests, newest first", gate=Gate.LOOK),
        Route("GET", "/requests/{id}", one, "A request, by its id", gate=Gate.LOOK),
    ]


async def _list(recent: RecentRequests, of_nodes: bool, call: Call) -> web.Response:
    query, limit = call.request.query, min(call.whole_number("limit", DEFAULT_LIMIT), MAX_LIMIT)
    wanted = [(holds, query[name]) for name, holds in FILTERS.items() if query.get(name)]
    found = (each for each in _visible(recent, call) if all(holds(each, value) for holds, value in wanted))
    shown = [_shown(describe(record), call, of_nodes) for record in islice(found, limit)]
    return call.json({"requests": shown})


async def _one(recent: RecentRequests, of_nodes: bool, call: Call) -> web.Response:
    wanted = call.request.match_info["id"]
    record = next((each for each in _visible(recent, call) if each.id == wanted), None)
    if record is None:
        message = "this gateway has no recent request with that id that this key may see"
        raise GatewayError(Code.REQUEST_NOT_FOUND, message)
    shown = describe(record)
    if of_nodes and record.replica:
        key = record.identity.encode("unicode_escape").decode()  # as the node was told it
        answer = await ask_node(call.settings, record.replica, "/requests", id=record.id, key=key, limit=1)
        for on_node in answer.get("requests", ()):
            shown = _joined(shown, on_node)
    return call.json(_shown(shown, call, of_nodes))


def _visible(recent: RecentRequests, call: Call) -> Iterator[Record]:
    caller = call.caller
    return (each for each in recent.newest_first() if caller.admin or each.identity == caller.identity)


def _shown(record: Json, call: Call, of_nodes: bool) -> Json:
    """Backends' addresses are for admins. Callers without a key are many people under one name."""
    if call.caller.admin:
        return record
    incidents = [
        each if each["kind"] == "fallback" else each | {"detail": ""} for each in record["incidents"]
    ]
    record |= {"incidents": incidents, "replica": None if of_nodes else record["replica"]}
    record["message"] = record["message"] and visible_message(call.caller, record["message"])
    return record if call.caller.keyed else record | {"client": None, "forwarded_for": None}


def _joined(front: Json, node: Json) -> Json:
    """To a front, all that its node did before the first token looks like reading the prompt."""
    waits = {
        name: round(front[name] + node.get(name, 0), 4)
        for name in ("prepare_seconds", "load_seconds", "queue_seconds", "stalled_seconds")
    }
    generation = max(front["generation_seconds"] - waits["stalled_seconds"], node["generation_seconds"])
    repaired = list(dict.fromkeys([*node.get("repaired", ()), *front.get("repaired", ())]))
    return front | {
        **waits,
        "prompt_seconds": round(max(front["seconds"] - sum(waits.values()) - generation, 0), 4),
        "generation_seconds": generation,
        "attempts": front["attempts"] + max(node["attempts"] - 1, 0),
        "incidents": front["incidents"] + node["incidents"],
        "replica": "/".join(filter(None, (front["replica"], node["replica"]))),
        "cache": node["cache"],
        **({"repaired": repaired} if repaired else {}),
    }
