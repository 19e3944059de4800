"""Learns what a llama-server can do, by asking it. Its version is no guide: many builds say b1."""

import hashlib
from typing import Protocol

import orjson

from gateway.backend.backend import ANSWER_SECONDS
from gateway.backend.errors import checked
from gateway.backend.http import Endpoint
from gateway.backend.template_probe import probe_template
from gateway.core.capabilities import Capabilities
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json

_RANDOM_SEED = 2**32 - 1
_TOO_OLD = (
    "its llama.cpp is too old: /props has no `chat_template_caps`. Update the server to build 9222 or later,"
    " or remove `llama_build` or `llama_server` to run the gateway's own engine"
)


class RenderCache(Protocol):
    """Keeps the prompts that a chat template rendered, for one build and its flags, also over a restart."""

    def get(self, question: str) -> str | None: ...
    def put(self, question: str, answer: str) -> None: ...


async def read_capabilities(
    endpoint: Endpoint, before: Capabilities | None = None, memo: RenderCache | None = None
) -> Capabilities:
    """Raises ValueError if the answers are not llama-server's, or those of one that is too old."""
    response = await endpoint.fetch("GET", "/props", seconds=ANSWER_SECONDS)
    props, meta = orjson.loads(checked(response)), await _read_meta(endpoint)
    try:
        defaults = props["default_generation_settings"]
        seed = (defaults.get("params") or {}).get("seed")
        if "chat_template_caps" not in props:  # such a build aborts on tool calls, and cuts long prompts
            raise ValueError(_TOO_OLD)
        identity = hashlib.sha256(orjson.dumps([props.get("build_info"), meta])).hexdigest()[:16]
        return Capabilities(
            n_ctx=int(defaults["n_ctx"]),
            slots=max(int(props["total_slots"]), 1),
            n_vocab=meta.get("n_vocab"),
            trained_context=meta.get("n_ctx_train"),
            width=int(meta.get("n_embd") or 0),
            template_bytes=len(props.get("chat_template") or ""),
            identity=identity,
            seed=None if seed == _RANDOM_SEED else seed,
            vision=bool((props.get("modalities") or {}).get("vision")),
            traits=await _habits(endpoint, props, identity, before.traits if before else None, memo),
            overflows_at=int(defaults["n_ctx"]),
        )
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its /props has no context size or slot count; is it a llama-server?") from None


async def _read_meta(endpoint: Endpoint) -> Json:
    models = await endpoint.fetch("GET", "/v1/models", seconds=ANSWER_SECONDS)
    try:
        return orjson.loads(models.body)["data"][0]["meta"] or {}
    except (ValueError, LookupError, TypeError):
        return {}


async def _habits(
    endpoint: Endpoint, props: Json, identity: str, known: TemplateTraits | None, memo: RenderCache | None
) -> TemplateTraits:
    """The probes take up to a few seconds, so a template that was probed before is not probed again."""
    if not props.get("chat_template"):
        return TemplateTraits()
    templates = [identity, props["chat_template"], props.get("chat_template_tool_use")]
    digest = hashlib.sha256(orjson.dumps(templates)).hexdigest()
    if known and known.template == digest:
        return known
    prompts: dict[str, str] = orjson.loads((memo and memo.get(digest)) or "{}")  # by request
    remembered = len(prompts)

    async def render(body: Json) -> str:
        if (request := orjson.dumps(body).decode()) not in prompts:
            prompts[request] = await _render(endpoint, body)
        return prompts[request]

    traits = await probe_template(render, digest)
    if memo and len(prompts) > remembered:
        memo.put(digest, orjson.dumps(prompts).decode())
    return traits


async def _render(endpoint: Endpoint, body: Json) -> str:
    response = await endpoint.fetch("POST", "/apply-template", orjson.dumps(body), ANSWER_SECONDS)
    return "" if response.status in (400, 500) else str(orjson.loads(checked(response))["prompt"])
