"""Learns what a llama-server can do, by asking it. Its version is no guide: many builds say b1."""

import hashlib

import orjson

from gateway.core.capabilities import Capabilities, Feature
from gateway.core.types import Json
from gateway.upstream.backend import ANSWER_SECONDS
from gateway.upstream.errors import from_response
from gateway.upstream.http import Endpoint, Exchange

MARKER = "vicuna-7f3a"  # a text that no template holds
_RANDOM_SEED = 2**32 - 1
_ROUTES = {Feature.MESSAGES: "/v1/messages", Feature.RESPONSES: "/v1/responses"}


async def read_capabilities(endpoint: Endpoint) -> Capabilities:
    """Raises ValueError if the answers are not llama-server's."""
    response = await endpoint.fetch("GET", "/props", seconds=ANSWER_SECONDS)
    if response.status != 200:
        raise from_response(response.status, response.body)
    props, meta = orjson.loads(response.body), await _read_meta(endpoint)
    try:
        defaults = props["default_generation_settings"]
        seed = (defaults.get("params") or {}).get("seed")
        # Trying for these faults would abort or stall a server that has them. All were mended by the time
        # that /props began to describe the template.
        mended = "chat_template_caps" in props
        return Capabilities(
            n_ctx=int(defaults["n_ctx"]),
            slots=max(int(props["total_slots"]), 1),
            n_vocab=meta.get("n_vocab"),
            trained_context=meta.get("n_ctx_train"),
            template_bytes=len(props.get("chat_template") or ""),
            identity=hashlib.sha256(orjson.dumps([props.get("build_info"), meta])).hexdigest()[:16],
            seed=None if seed == _RANDOM_SEED else seed,
            vision=bool((props.get("modalities") or {}).get("vision")),
            features=frozenset(Feature) - await _missing(endpoint, props.get("chat_template_caps")),
            streams_tool_calls=mended,
            flushes_at_end=mended,
            notices_early_hang_up=mended,
            writes_whole_responses=mended,
            refuses_wrong_kind=mended,
            shares_kv_by_default=mended,
        )
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its /props has no context size or slot count; is it a llama-server?") from None


async def _read_meta(endpoint: Endpoint) -> Json:
    models = await endpoint.fetch("GET", "/v1/models", seconds=ANSWER_SECONDS)
    try:
        return orjson.loads(models.body)["data"][0]["meta"] or {}
    except (ValueError, LookupError, TypeError):
        return {}


async def _missing(endpoint: Endpoint, template: Json | None) -> set[Feature]:
    """`template` is how /props describes the chat template. A build that does so has every route."""
    if template is not None:
        return {Feature.TEXT_PARTS} if await _loses_parts(endpoint, template) else set()
    missing = {each for each, path in _ROUTES.items() if (await _post(endpoint, path, {})).status == 404}
    two = {"messages": [{"role": "user", "content": MARKER}], "n": 2}
    if (await _post(endpoint, "/apply-template", two)).status != 200:
        missing.add(Feature.SEVERAL_CHOICES)
    return missing


async def _loses_parts(endpoint: Endpoint, template: Json) -> bool:
    """A template that fails llama-server's own probe has both of these off, and gets lists as they are."""
    if template.get("supports_string_content", True) or template.get("supports_typed_content", True):
        return False
    messages = [{"role": "user", "content": [{"type": "text", "text": MARKER}]}]
    return MARKER.encode() not in (await _post(endpoint, "/apply-template", {"messages": messages})).body


async def _post(endpoint: Endpoint, path: str, body: Json) -> Exchange:
    return await endpoint.fetch("POST", path, orjson.dumps(body), ANSWER_SECONDS)
