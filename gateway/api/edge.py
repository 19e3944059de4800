"""Every request's way in, and its one way out: release, log, count, render."""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog
from aiohttp import web

from gateway.api.access import Access, Caller
from gateway.api.call import Call, Gate, Route
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.dialects.shapes import ANTHROPIC, LLAMA, OLLAMA, OPENAI, Shape
from gateway.pipeline.job import Record
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
CLIENT_CLOSED = "client_closed"
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_EXPOSED = (
    "X-Request-Id, X-Should-Retry, Retry-After, "
    "X-Gateway-Relaxed, X-Gateway-Truncated-Turns, X-Gateway-Dropped-Tools"
)
# llama-server's other spellings of the same routes.
_ALIASES = {
    "/v1/chat/completions": ["/chat/completions"],
    "/v1/responses": ["/responses"],
    "/v1/rerank": ["/rerank", "/reranking", "/v1/reranking"],
    "/v1/models": ["/models"],
    "/completion": ["/completions"],
    "/embeddings": ["/embedding"],
    "/health": ["/v1/health"],
}
_NOBODY = Caller("", models=frozenset(), keyed=False)


class Edge:
    def __init__(self, settings: Settings, metrics: Metrics, journal: Journal) -> None:
        self._settings, self._metrics, self._journal = settings, metrics, journal
        self.access = Access(settings)
        self.draining = False
        self._in_flight: dict[asyncio.Task[Any], bool] = {}  # whether `abort` has cancelled it
        self._admitted = 0
        metrics.in_flight.set_function(lambda: len(self._in_flight))

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.access.configure(settings)

    def application(self, routes: Sequence[Route]) -> web.Application:
        app = web.Application()
        for route in routes:
            for path in _paths(route):
                app.router.add_route(route.method, path, partial(self._serve, route))
            if route.path in ("/health", "/ready"):
                app.router.add_route("HEAD", route.path, partial(self._serve, route))
        app.router.add_route("*", "/{rest:.*}", partial(self._serve_unknown, routes))
        return app

    def activity(self) -> int | None:
        """How many requests for work there have been, or None while any is in flight."""
        return None if self._in_flight else self._admitted

    async def drain(self) -> None:
        """Refuses new work and waits for the rest. What outlasts `timeouts.drain` ends in an error."""
        self.draining = True
        await self._until_idle(self._settings.timeouts.drain)
        self.abort()
        await self._until_idle(1)

    def abort(self) -> None:
        for task, aborted in self._in_flight.items():
            if not aborted:
                self._in_flight[task] = task.cancel()

    async def _until_idle(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while self._in_flight and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        offered = request.headers.get("X-Request-Id", "")
        record = Record(
            offered if _REQUEST_ID.fullmatch(offered) else f"{random.getrandbits(64):016x}", route.api
        )
        call = Call(request, self._settings, record, route.shape, _NOBODY, {"X-Request-Id": record.id})
        if route.shape is ANTHROPIC:
            call.headers["Request-Id"] = record.id
        if (origin := request.headers.get("Origin")) and self.access.allows_origin(origin):
            call.headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}
            call.headers["Vary"] = "Origin"
        outcome: str = CLIENT_CLOSED
        try:
            try:
                response = await self._admit_and_run(route, call)
                outcome = "ok"
            except GatewayError as error:
                outcome = error.code
                response = await self._render(error, call)
            except Exception:
                outcome = Code.INTERNAL_ERROR
                log.exception("request failed", request_id=record.id)
                message = f"the gateway failed; its log has the cause under request id {record.id}"
                response = await self._render(GatewayError(Code.INTERNAL_ERROR, message), call)
            return response
        finally:
            if call.stream:
                call.stream.abandon()
            if route.gate in (Gate.WORK, Gate.ADMIN) or outcome != "ok":
                self._account(call, route, outcome)

    async def _admit_and_run(self, route: Route, call: Call) -> web.StreamResponse:
        if route.gate is Gate.OPEN:
            return await route.handler(call)
        caller = call.caller = self.access.identify(call.request.headers)
        call.record.key = caller.name
        if caller.front:
            # It reads errors in one shape, and its callers queue fairly under their own keys.
            call.shape, call.record.key = OPENAI, call.request.headers.get("X-Gateway-Key", caller.name)
        if route.gate is Gate.LOOK:
            return await route.handler(call)
        if route.gate is Gate.ADMIN and not caller.admin:
            raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
        if self.draining:
            raise _shutting_down()
        task = asyncio.current_task()
        assert task is not None
        caller.begin()
        self._in_flight[task] = False
        self._admitted += 1
        try:
            return await route.handler(call)
        except asyncio.CancelledError:
            if self._in_flight[task] and not task.uncancel():  # and the client has not left as well
                raise _shutting_down() from None
            raise
        finally:
            del self._in_flight[task]
            caller.end()

    async def _render(self, error: GatewayError, call: Call) -> web.StreamResponse:
        record = call.record
        if call.caller is not _NOBODY:
            self._journal.note("refusal", record.model, error.code, error.message, record.key)
        if call.stream and call.stream.begun:
            call.stream.send(call.shape.event(error))
            return await call.stream.finish()
        if error.status in (429, 503):
            call.headers["Retry-After"] = str(max(error.details.get("retry_after", 1), 1))
        elif error.status == 401:
            call.headers["WWW-Authenticate"] = "Bearer"
        elif error.status == 501:
            call.headers["X-Should-Retry"] = "false"  # the SDKs retry every 5xx unless told
        return call.json(call.shape.body(error), error.status)

    def _account(self, call: Call, route: Route, outcome: str) -> None:
        record, usage = call.record, call.record.usage
        seconds = time.monotonic() - record.arrived
        self._metrics.count_request(record.model, record.api, outcome)
        if record.attempts:
            timed = self._metrics.of_model(record.model)
            timed.duration.observe(seconds)
            timed.queue_wait.observe(record.queue_wait or 0)
            if record.first_token is not None:
                timed.first_token.observe(record.first_token)
            if usage and record.n_ctx:
                timed.context_used.observe(min((usage.prompt + usage.generated) / record.n_ctx, 1))
        if usage:
            self._metrics.count_tokens(
                record.model, call.caller.name, usage.prompt, usage.cached, usage.generated
            )
        log.info(
            "request",
            request_id=record.id,
            route=route.path,
            model=record.model,
            key=record.key,
            code=outcome,
            seconds=round(seconds, 4),
            attempts=record.attempts,
            prompt_tokens=usage.prompt if usage else None,
            generated_tokens=usage.generated if usage else None,
        )

    async def _serve_unknown(self, routes: Sequence[Route], request: web.Request) -> web.StreamResponse:
        """No other path reaches a backend. This also answers a browser's preflight."""
        here = [route for route in routes if request.path in _paths(route)]
        shape = here[0].shape if here else _likely_shape(request.path)
        methods = ", ".join(route.method for route in here)

        async def answer(call: Call) -> web.StreamResponse:
            if request.method == "OPTIONS" and "Access-Control-Allow-Origin" in call.headers:
                asked = request.headers.get("Access-Control-Request-Headers", "")
                allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": asked}
                return web.Response(
                    status=204, headers=call.headers | allowed | {"Access-Control-Max-Age": "600"}
                )
            if not here:
                raise GatewayError(Code.ROUTE_NOT_FOUND, "no such route; /openapi.json lists them")
            call.headers["Allow"] = methods
            raise GatewayError(Code.METHOD_NOT_ALLOWED, f"this route takes {methods}")

        return await self._serve(Route("*", "*", answer, "", shape=shape, gate=Gate.OPEN), request)


def _paths(route: Route) -> list[str]:
    return [route.path, *_ALIASES.get(route.path, ())]


def _likely_shape(path: str) -> Shape:
    """Of the API that the caller of an unknown path most likely speaks."""
    if path.startswith("/api/"):
        return OLLAMA
    if "/v1/messages" in path:
        return ANTHROPIC
    return OPENAI if "/v1" in path else LLAMA


def _shutting_down() -> GatewayError:
    return GatewayError(Code.MODEL_UNAVAILABLE, "the gateway is shutting down; send the request again")
