"""A running llama-server: what it says about itself, and whether it is getting anywhere."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Callable

import orjson

from gateway.core.model import Kind, Props
from gateway.core.types import Json
from gateway.upstream.errors import from_response
from gateway.upstream.http import AlreadyHung, Cut, Endpoint, Exchange, Stalled, Unreachable

POLL_SECONDS = 0.025
ANSWER_SECONDS = 10  # for a route that does not wait for the main loop
WIND_DOWN_LOOKS = 3  # at most, since /slots does not say whose work a slot holds
MARKER = "vicuna-7f3a"  # a text that no template holds
_LEAST_WORK: dict[Kind, tuple[str, Json]] = {
    # With the prompt cache, this would abort an old build that reranks.
    Kind.CHAT: ("/completion", {"prompt": "a", "n_predict": 1, "cache_prompt": False}),
    Kind.EMBEDDING: ("/v1/embeddings", {"input": "a"}),
    Kind.RERANK: ("/v1/rerank", {"query": "a", "documents": ["a"]}),
}


class Backend:
    def __init__(self, endpoint: Endpoint, props: Props, kind: Kind | None = None) -> None:
        self.endpoint = endpoint
        self.props = props
        self.kind = kind  # of a server that someone else runs, where it is known
        self.seconds_per_token = math.inf  # in its latest answer
        self._busy, self._worked_at = False, 0.0
        self._tasks: list[object] | None = None  # of its slots, at the latest look
        self.answered_at = 0.0  # when its main loop last turned, at work or not
        self._probe: asyncio.Task[Cut | None] | None = None

    def last_worked(self, patience: float) -> float:
        """When it was last seen at work. Starts the next look, which takes at most `patience` seconds.

        Only the main loop answers /slots, between batches. So an answer that shows a busy slot proves that
        a prompt is being processed, where /health would answer even if the server hung.
        """
        self._next_look(patience)
        return self._worked_at

    def saw_event(self, at: float) -> None:
        """An event of any stream is a sign of work too, and comes when no thread is left for /slots."""
        self._worked_at = max(self._worked_at, at)

    async def catch_up(self, patience: float) -> Cut | None:
        """Waits until its main loop has taken up the tasks it has now. Returns how it failed, if it did.

        A look that is under way may show a failure, but its answer may be older than those tasks.
        """
        if self._probe and not self._probe.done() and (cut := await asyncio.shield(self._probe)):
            return cut
        return await asyncio.shield(self._next_look(patience))

    async def wind_down(self, patience: float) -> Cut | None:
        """Waits out the tokens that follow a hang-up. Returns how it failed meanwhile, if it did."""
        for _ in range(WIND_DOWN_LOOKS):
            if (cut := await self.catch_up(patience)) or not self._busy:
                return cut
            await asyncio.sleep(POLL_SECONDS)
        return None

    def _next_look(self, patience: float) -> asyncio.Task[Cut | None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._look(patience))
        return self._probe

    async def _look(self, patience: float) -> Cut | None:
        response = None
        while response is None:
            asked = time.monotonic()
            try:
                response = await self.endpoint.fetch("GET", "/slots", seconds=patience)
            except Stalled as cut:
                if self._worked_at <= asked:
                    return cut
            except Cut as cut:
                return Cut(str(cut))  # `Unreachable` would clear the request that the look is about
        if response.status == 200:
            self._busy, self.answered_at = False, time.monotonic()
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # no sign of work
                self._read_slots(orjson.loads(response.body))
        return None

    def _read_slots(self, slots: list[Json]) -> None:
        """Between two batches of a list of inputs, an old build has no busy slot. Only the task ids move."""
        before, self._tasks = self._tasks, [slot.get("id_task") for slot in slots]
        self._busy = any(slot["is_processing"] for slot in slots)
        if self._busy or before not in (None, self._tasks):
            self._worked_at = self.answered_at


async def wait_until_up(endpoint: Endpoint, keep_knocking: Callable[[], bool]) -> None:
    """Returns once the model has loaded. Raises Cut if nothing listens and `keep_knocking` says no."""
    started = time.monotonic()
    while True:
        try:
            health = await endpoint.fetch("GET", "/health", seconds=ANSWER_SECONDS)
            if health.status == 200:
                return
            if health.status != 503:
                raise from_response(health.status, health.body)
        except Cut:
            if not keep_knocking():
                raise
        await asyncio.sleep(min(POLL_SECONDS + (time.monotonic() - started) / 50, 1))


async def shows_slots(endpoint: Endpoint, patience: float) -> bool:
    """Raises Cut if it hangs. A hung server answers everything that does not wait for its main loop."""
    return _succeeded(await endpoint.fetch("GET", "/slots", seconds=patience))


async def do_least_work(endpoint: Endpoint, kind: Kind | None, patience: float) -> bool:
    """Whether it does work of this kind. Raises Cut if it hangs, or has no slot to spare."""
    path, body = _LEAST_WORK[kind or Kind.CHAT]
    return _succeeded(await endpoint.fetch("POST", path, orjson.dumps(body), patience))


async def rule_out_a_hang(endpoint: Endpoint, kind: Kind | None, patience: float) -> None:
    """Raises Unreachable if a request would fail there through no fault of its own."""
    try:
        if not await shows_slots(endpoint, patience):
            await do_least_work(endpoint, kind, patience)
    except Cut as cut:
        raise (AlreadyHung if isinstance(cut, Stalled) else Unreachable)(str(cut)) from None


def _succeeded(response: Exchange) -> bool:
    """Raises Cut if the answer is a proxy's, for a server that gave none."""
    if response.status != 200 and isinstance(error := from_response(response.status, response.body), Cut):
        raise error
    return response.status == 200


async def read_props(endpoint: Endpoint) -> Props:
    """Raises ValueError if the answers are not llama-server's."""
    response = await endpoint.fetch("GET", "/props", seconds=ANSWER_SECONDS)
    if response.status != 200:
        raise from_response(response.status, response.body)
    props = orjson.loads(response.body)
    models = await endpoint.fetch("GET", "/v1/models", seconds=ANSWER_SECONDS)
    try:
        meta = orjson.loads(models.body)["data"][0]["meta"] or {}
    except (ValueError, LookupError, TypeError):
        meta = {}
    try:
        return Props(
            n_ctx=int(props["default_generation_settings"]["n_ctx"]),
            slots=max(int(props["total_slots"]), 1),
            n_vocab=meta.get("n_vocab"),
            trained_context=meta.get("n_ctx_train"),
            template_bytes=len(props.get("chat_template") or ""),
            identity=hashlib.sha256(orjson.dumps([props.get("build_info"), meta])).hexdigest()[:16],
            vision=bool((props.get("modalities") or {}).get("vision")),
            legacy="chat_template_caps" not in props,
            loses_parts=await _loses_parts(endpoint, props.get("chat_template_caps") or {}),
        )
    except (LookupError, TypeError):
        raise ValueError("its /props has no context size or slot count; is it a llama-server?") from None


async def _loses_parts(endpoint: Endpoint, caps: Json) -> bool:
    """A template that fails llama-server's own probe has both of these off, and gets lists as they are."""
    if caps.get("supports_string_content", True) or caps.get("supports_typed_content", True):
        return False
    messages = [{"role": "user", "content": [{"type": "text", "text": MARKER}]}]
    body = orjson.dumps({"messages": messages})
    return MARKER.encode() not in (await endpoint.fetch("POST", "/apply-template", body, ANSWER_SECONDS)).body
