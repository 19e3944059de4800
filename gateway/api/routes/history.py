"""`/history`: the last hour of traffic, for whoever may read the metrics."""

from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.query import whole_number
from gateway.core.errors import Code, GatewayError
from gateway.telemetry.history import SPAN, History
from gateway.telemetry.observer import Observer


def routes(history: History, observer: Observer) -> list[Route]:
    summary = "Requests, tokens and latencies of the last hour"
    return [Route("GET", "/history", partial(_history, history, observer), summary, gate=Gate.LOOK)]


def sees_traffic(call: Call) -> bool:
    return call.caller.keyed or call.caller.admin or "metrics" in call.settings.open


async def _history(history: History, observer: Observer, call: Call) -> web.Response:
    if not sees_traffic(call):
        raise GatewayError(Code.FORBIDDEN, "/history needs a key, unless `metrics` is under `open`")
    seconds = whole_number(call, "seconds", SPAN)
    observer.catch_up()
    return call.json(history.report(seconds, (each.record for each in observer.generating)))
