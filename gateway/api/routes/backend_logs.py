"""`/admin/logs`: what a model's llama-server processes have written."""

import asyncio
from dataclasses import asdict, replace
from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.query import whole_number
from gateway.api.routes import listing
from gateway.api.routes.nodes import ask_node
from gateway.core.errors import Code, GatewayError, invalid
from gateway.fleet.base import Fleet

DEFAULT_LINES = 100
MOST_NODES = 16


def routes(fleet: Fleet) -> list[Route]:
    # Not Gate.ADMIN, which is for work: a log is wanted during a drain too, and may be polled.
    summary = "The recent log of a model's running and failed backends, for an admin"
    return [Route("GET", "/admin/logs", partial(_logs, fleet), summary, gate=Gate.LOOK)]


async def _logs(fleet: Fleet, call: Call) -> web.Response:
    if not call.caller.admin:
        raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
    if not (name := call.request.query.get("model")):
        raise invalid("`model` is required", "model")
    model, lines = await listing.look_up(fleet, call, name), whole_number(call, "lines", DEFAULT_LINES)
    logs = [
        asdict(replace(each, lines=each.lines[-lines:] if lines else [])) for each in fleet.logs(model.name)
    ]
    urls = [
        node.url
        for node in fleet.status().nodes
        if any(replica.id.startswith(f"{node.url}/") for replica in model.replicas)
    ][:MOST_NODES]
    asking = (ask_node(call.settings, url, "/admin/logs", model=model.name, lines=lines) for url in urls)
    for url, answer in zip(urls, await asyncio.gather(*asking), strict=True):
        logs += [each | {"replica": f"{url}/{each['replica']}"} for each in answer.get("logs", ())]
    return call.json({"model": model.name, "logs": logs})
