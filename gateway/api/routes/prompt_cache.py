"""The route that clears saved conversations."""

from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.core.errors import invalid
from gateway.core.sender import ANONYMOUS
from gateway.fleet.base import Fleet

_FILTERS = ("model", "key")


def routes(fleet: Fleet) -> list[Route]:
    summary = "Remove the prompt cache's files: all, or those of a `model` or a `key`"
    return [Route("POST", "/admin/clear-cache", partial(_clear, fleet), summary, gate=Gate.ADMIN)]


async def _clear(fleet: Fleet, call: Call) -> web.Response:
    body = await call.read_json() if call.request.body_exists else {}
    for name, value in body.items():
        if name not in _FILTERS or not (value and isinstance(value, str)):
            raise invalid("give a `model` or a `key` by name, or no field to clear everything", name[:100])
    key, known = body.get("key"), {each.name: each.identity for each in call.settings.api_keys}
    found = 0
    for filed in {key, key and known.get(key, key)}:  # a key without a name is filed under its fingerprint
        found += await fleet.clear_cache(body.get("model"), filed)
    # A key that was removed is known by its states. A front's keys are for the front to know.
    if not (found or key in (None, ANONYMOUS, *known) or call.caller.front):
        raise invalid("there is no key of this name, and nothing was saved under it", "key")
    return call.json({"status": "cleared", "conversations": found})
