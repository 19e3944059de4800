"""Every request's way in, and its one way out: release, log, count, render."""

import asyncio
import math
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import structlog
from aiohttp import web

from gateway.accounts.access import Access, Caller, too_many_in_flight
from gateway.accounts.budgets import RESERVATION, TokenReservation
from gateway.accounts.ledger import Ledger
from gateway.api.door.bodies import READ_BUFFER, BodyBudget, discard_rest
from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.delivery import PIECE, LargeResponses
from gateway.api.door.visibility import visible_message
from gateway.checks.sandbox.sandbox import ASKER
from gateway.config.settings import Settings
from gateway.config.units import Rate
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.names import Names
from gateway.core.sender import Priority, Sender
from gateway.dialects.framing import ANTHROPIC, LLAMA, OLLAMA, OPENAI, Framing
from gateway.telemetry.observer import CLIENT_CLOSED, OK, Observer

log = structlog.get_logger()
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_LIMITS = [f"X-RateLimit-{a}-{b}" for b in ("Tokens", "Requests") for a in ("Limit", "Remaining", "Reset")]
_EXPOSED = (
    f"X-Request-Id, X-Should-Retry, Retry-After, {', '.join(_LIMITS)}, "
    "X-Gateway-Relaxed, X-Gateway-Truncated-Turns, X-Gateway-Dropped-Tools, X-Gateway-Dropped-Input, "
    "X-Gateway-Truncated-Inputs, X-Gateway-Adapted, X-Gateway-Ignored, X-Gateway-Model, X-Gateway-Repaired"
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
_FOR_OLLAMA = (
    "this gateway needs a valid API key, which the `ollama` command cannot send; use a client that can, "
    "or list models under `anonymous` in the gateway's config"
)
_KEY_PARTS = 7  # a key may have this many requests in flight for each place that it leaves free
_NOBODY = Caller("", models=frozenset(), keyed=False)
_PRIORITIES = {each.name.lower(): each for each in Priority}
_NO_SENDER = Sender("", 0)


class Edge:
    """Runs every route's handler behind authentication and limits, and drains them at a shutdown."""

    def __init__(
        self, settings: Settings, observer: Observer, ledger: Ledger, names: Callable[[], Names]
    ) -> None:
        self._settings, self._observer, self._ledger = settings, observer, ledger
        self.access = Access(settings, names)
        self.bodies, self._deliveries = BodyBudget(settings), LargeResponses()
        self.capacity = sys.maxsize  # requests in flight that there are descriptors for
        self.serving: set[object] = set()  # the connections that have a request
        self.draining = False
        self._in_flight: dict[asyncio.Task[Any], Call] = {}
        self._aborted: dict[asyncio.Task[Any], GatewayError] = {}  # and the error that each is to end in
        self._admitted = 0

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.access.configure(settings)
        self.bodies.share.resize(settings.limits.bodies)
        for task, call in self._in_flight.items():
            try:
                self.access.identify(call.request.headers)
            except GatewayError as refusal:  # its key is revoked, so it ends unless a backend has begun on it
                if not call.observation.record.attempts and task is not asyncio.current_task():
                    self._abort(task, refusal)

    def application(self, routes: Sequence[Route]) -> web.Application:
        app = web.Application(handler_args={"read_bufsize": READ_BUFFER})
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
        for task in self._in_flight:
            self._abort(task, _shutting_down())

    def _abort(self, task: asyncio.Task[Any], error: GatewayError) -> None:
        if task not in self._aborted and task.cancel():
            self._aborted[task] = error

    async def _until_idle(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while self._in_flight and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        offered = request.headers.get("X-Request-Id", "")
        request_id = offered if _REQUEST_ID.fullmatch(offered) else f"{random.getrandbits(64):016x}"
        observation = self._observer.begin(request_id, route.api, route.path, request.remote)
        if work := route.gate in (Gate.WORK, Gate.ADMIN):
            observation.started(request.headers)
        headers = {"X-Request-Id": request_id}
        call = Call(
            request, self._settings, observation, route.framing, _NOBODY, _NO_SENDER, self.bodies, headers
        )
        if route.framing is ANTHROPIC:
            call.headers["Request-Id"] = request_id
        if (origin := request.headers.get("Origin")) and self.access.allows_origin(origin):
            call.headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}
            call.headers["Vary"] = "Origin"
        outcome, error = CLIENT_CLOSED, None
        self.serving.add(request.protocol)
        try:
            try:
                response = await self._admit_and_run(route, call)
                outcome = OK
                return response
            except GatewayError as refusal:
                error = refusal.with_details()  # a copy without the traceback, which holds the request
            except Exception:
                log.exception("request failed", request_id=request_id)
                message = f"the gateway failed; its log has the cause under request id {request_id}"
                error = GatewayError(Code.INTERNAL_ERROR, message)
            outcome = error.code
            return await self._render(error, call)
        finally:
            self.serving.discard(request.protocol)
            if not request.content.is_eof():
                discard_rest(request)
            if call.stream:
                call.stream.abandon()
            if work or outcome != OK:
                observation.ended(outcome, error)

    async def _admit_and_run(self, route: Route, call: Call) -> web.StreamResponse:
        if route.gate is Gate.OPEN:
            return await self._run(route, call)
        caller = call.caller = self.access.identify(call.request.headers)
        seed, priority = random.getrandbits(31), _PRIORITIES[caller.grant.priority]
        call.sender = Sender(caller.name, seed, None, priority, identity=caller.identity)
        if caller.front:
            _speak_for_client(call)
        call.observation.identified(call.sender.key, caller.name, caller.identity)
        if route.gate is Gate.LOOK:
            return await self._run(route, call)
        if route.gate is Gate.ADMIN and not caller.admin:
            raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
        if self.draining:
            raise _shutting_down()
        if caller.tally.running >= _KEY_PARTS * (self.capacity - len(self._in_flight)):
            call.headers["Connection"] = "close"
            message = "the gateway has no file descriptors for another request; send it again"
            raise GatewayError(Code.MODEL_UNAVAILABLE, message)
        ASKER.set(call.sender.key)
        task = asyncio.current_task()
        assert task is not None
        caller.begin()
        self._in_flight[task] = call
        self._admitted += 1
        own, ended = caller.grant.limits, None
        try:
            if (budget := own.tokens) and route.gate is Gate.WORK:
                # The pipeline reserves tokens with it, once it knows how many the request may use.
                RESERVATION.set(
                    claim := TokenReservation(self._ledger, caller.identity, budget, call.headers)
                )
                await claim.check()
            if own.concurrent and self._ledger.shared:
                ended = asyncio.Event()
                if not await self._ledger.sharing.take_seat(caller.identity, own.concurrent, ended):
                    raise too_many_in_flight(own.concurrent)
            if rate := own.rate:
                await self._hold_to_rate(caller, rate, call.headers)
            return await self._run(route, call)
        except asyncio.CancelledError:
            if task in self._aborted and not task.uncancel():  # and the client has not left as well
                raise self._aborted[task] from None
            raise
        finally:
            del self._in_flight[task]
            self._aborted.pop(task, None)
            caller.end()
            if ended:
                ended.set()

    async def _hold_to_rate(self, caller: Caller, rate: Rate, headers: dict[str, str]) -> None:
        """Says in OpenAI's headers what is left of it."""
        bucket = caller.tally.bucket
        assert bucket is not None
        wait = await self._ledger.sharing.take_request(caller.identity, bucket)
        headers["X-RateLimit-Limit-Requests"] = str(rate.requests)
        headers["X-RateLimit-Remaining-Requests"] = str(max(int(bucket.size - bucket.spent), 0))
        headers["X-RateLimit-Reset-Requests"] = f"{math.ceil(bucket.spent / bucket.per_second)}s"
        if wait:
            message = f"this key may send {rate.requests} requests in {rate.seconds:g} s"
            raise GatewayError(Code.RATE_LIMITED, message, retry_after=math.ceil(wait))

    async def _run(self, route: Route, call: Call) -> web.StreamResponse:
        try:
            response = await route.handler(call)
        finally:
            if call.upload:
                call.upload.release()
        if type(response) is web.Response and type(body := response.body) is bytes and len(body) > PIECE:
            return await self._deliveries.send(call, response, body)
        return response

    async def _render(self, error: GatewayError, call: Call) -> web.StreamResponse:
        if error.status >= 500:
            error = GatewayError(error.code, visible_message(call.caller, error.message), **error.details)
        if call.stream and call.stream.begun:
            call.stream.send(call.framing.event(error))
            return await call.stream.finish()
        if not call.request.content.is_eof() or call.request.content.exception():
            call.headers["Connection"] = "close"  # aiohttp may drop it, and the client must know
        if error.status == 401 and call.request.headers.get("User-Agent", "").startswith("ollama/"):
            error = GatewayError(Code.FORBIDDEN, _FOR_OLLAMA)  # it drops the body of a 401
        if error.status in (429, 503):
            call.headers["Retry-After"] = str(max(error.details.get("retry_after", 1), 1))
        elif error.status == 401:
            call.headers["WWW-Authenticate"] = "Bearer"
        elif error.status == 501:
            call.headers["X-Should-Retry"] = "false"  # the SDKs retry every 5xx unless told
        return call.json(call.framing.body(error), error.status)

    async def _serve_unknown(self, routes: Sequence[Route], request: web.Request) -> web.StreamResponse:
        """No other path reaches a backend. This also answers a browser's preflight."""
        here = [route for route in routes if request.path in _paths(route)]
        framing = here[0].framing if here else _likely_framing(request.path)
        methods = ", ".join(route.method for route in here)

        async def answer(call: Call) -> web.StreamResponse:
            if request.method == "OPTIONS" and "Access-Control-Allow-Origin" in call.headers:
                asked = request.headers.get("Access-Control-Request-Headers", "")
                call.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
                call.headers |= {"Access-Control-Allow-Headers": asked, "Access-Control-Max-Age": "600"}
                return web.Response(status=204, headers=call.headers)
            if not here:
                raise GatewayError(Code.ROUTE_NOT_FOUND, "no such route; /openapi.json lists them")
            call.headers["Allow"] = methods
            raise GatewayError(Code.METHOD_NOT_ALLOWED, f"this route takes {methods}")

        return await self._serve(Route("*", "*", answer, "", framing=framing, gate=Gate.OPEN), request)


def _speak_for_client(call: Call) -> None:
    """A front reads errors in one shape, and its callers queue fairly under their own keys."""
    call.framing = OPENAI
    try:
        call.sender = call.sender.with_headers(call.request.headers)
    except ValueError:
        raise invalid("an X-Gateway header is malformed") from None


def _paths(route: Route) -> list[str]:
    return [route.path, *_ALIASES.get(route.path, ())]


def _likely_framing(path: str) -> Framing:
    """Of the API that the caller of an unknown path most likely speaks."""
    if path.startswith("/api/"):
        return OLLAMA
    if "/v1/messages" in path:
        return ANTHROPIC
    return OPENAI if "/v1" in path else LLAMA


def _shutting_down() -> GatewayError:
    return GatewayError(Code.MODEL_UNAVAILABLE, "the gateway is shutting down; send the request again")
