"""Saves and restores a backend's slots. Each call raises TransportError or GatewayError."""

from typing import Any, NamedTuple

import orjson

from gateway.upstream.errors import from_response
from gateway.upstream.http import Endpoint, TransportError

# A chat's answer does not say which slot it had, and naming one would bypass the server's cache in RAM.
# So a request carries a number in this field, which /slots shows and only a context shift would read.
TAG = "n_discard"


class Slot(NamedTuple):
    id: int
    busy: bool
    tokens: int | None  # old builds do not say


class Copied(NamedTuple):
    tokens: int
    size: int
    seconds: float


async def by_tag(endpoint: Endpoint, patience: float) -> dict[int, Slot]:
    """The slots, by the tags of their latest requests."""
    return {
        each["params"].get(TAG): Slot(each["id"], each["is_processing"], each.get("n_prompt_tokens"))
        for each in await _call(endpoint, "GET", "/slots", None, patience)
        if "params" in each
    }


async def save(endpoint: Endpoint, slot: int, file: str, patience: float) -> Copied:
    """A busy slot is saved once its answer has ended. After a failed write, some builds report 0 bytes."""
    said = await _call(endpoint, "POST", f"/slots/{slot}?action=save", {"filename": file}, patience)
    return Copied(said["n_saved"], said["n_written"], said["timings"]["save_ms"] / 1000)


async def restore(endpoint: Endpoint, file: str, tag: int, token: int, patience: float) -> Copied | None:
    """Loads a state where the server would put a new conversation. None if another request came between.

    A restore overwrites its slot, but leaves the slot's checkpoints, which a sliding-window model would go
    on from. So a prompt of one token goes first: for that, the server moves what is in the way to its cache
    in RAM, and drops the checkpoints.
    """
    least = {"prompt": [token], "n_predict": 1, "cache_prompt": False, "temperature": 0, TAG: tag}
    await _call(endpoint, "POST", "/completion", least | {"response_fields": ["stop"]}, patience)
    slots = await by_tag(endpoint, patience)
    if tag not in slots:
        return None
    path = f"/slots/{slots[tag].id}?action="
    said = await _call(endpoint, "POST", path + "restore", {"filename": file}, patience)
    after = await by_tag(endpoint, patience)
    if tag in after:
        return Copied(said["n_restored"], said["n_read"], said["timings"]["restore_ms"] / 1000)
    if not any(each.busy for each in after.values() if each.id == slots[tag].id):
        await _call(endpoint, "POST", path + "erase", {}, patience)
    return None


async def _call(endpoint: Endpoint, method: str, path: str, body: object, patience: float) -> Any:
    response = await endpoint.fetch(method, path, b"" if body is None else orjson.dumps(body), patience)
    if response.status != 200:
        raise from_response(response.status, response.body)
    try:
        return orjson.loads(response.body.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise TransportError("the backend's answer is not JSON") from None
