"""The routes that reach a backend as they are."""

import math
from dataclasses import replace
from functools import partial

import orjson
from aiohttp import web
from cachetools import TTLCache

from gateway.api.door.call import Call, Gate, Route
from gateway.core.edits import without
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects import lookups
from gateway.dialects.base import Dialect, Generative
from gateway.dialects.chat import Chat
from gateway.dialects.completions import Completions, Infill, Native
from gateway.dialects.custom_tools import CustomCalls
from gateway.dialects.framing import LLAMA
from gateway.dialects.vectors import Cut, Embeddings, NativeEmbeddings, Rerank
from gateway.pipeline import Pipeline
from gateway.request.openai.bodies import COHERE_TOKENS_PER_DOCUMENT
from gateway.request.truncation import cut_to_fit

DIALECTS: dict[Dialect, str] = {
    Chat(): "OpenAI chat completions",
    Completions(): "OpenAI text completions",
    lookups.InputTokens(): "Count the tokens of a chat request, images included",
    Embeddings(): "OpenAI embeddings",
    Rerank(): "Rank documents against a query",
    Native(): "llama.cpp's completion",
    NativeEmbeddings(): "llama.cpp's embeddings",
    Infill(): "llama.cpp's fill in the middle",
    lookups.Tokenize(): "Text to tokens",
    lookups.Detokenize(): "Tokens to text",
    lookups.ApplyTemplate(): "The prompt that a chat becomes",
    lookups.GrammarCheck(): "Check a grammar or a schema, and test samples against it",
}
# These change a backend's state or touch its files. Each stays closed until its name is under `open`.
_CLOSED = (
    ("props", "POST", "/props", "Change a backend's properties"),
    ("slots", "GET", "/slots", "A backend's slots"),
    ("slots", "POST", r"/slots/{id:[0-9]+}", "Save, restore or erase a slot"),
    ("lora", "GET", "/lora-adapters", "A backend's LoRA adapters"),
    ("lora", "POST", "/lora-adapters", "Set the scale of LoRA adapters"),
)
_UNRELATED = {"query": "Who wrote Hamlet?", "documents": ["Tin melts at 232 degrees."]}


def routes(pipeline: Pipeline) -> list[Route]:
    found = [
        Route("POST", each.path, partial(_forward, pipeline, each), summary, each.api, each.framing)
        for each, summary in DIALECTS.items()
    ]
    cohere = partial(_cohere_rerank, pipeline, TTLCache(1024, ttl=600))
    found.append(Route("POST", "/v2/rerank", cohere, "Cohere's rerank", Rerank.api, Rerank.framing))
    props = partial(_pass, pipeline, None)
    found.append(Route("GET", "/props", props, "A backend's properties", "props", LLAMA))
    for name, method, path, summary in _CLOSED:
        found.append(Route(method, path, partial(_pass, pipeline, name), summary, name, LLAMA, Gate.ADMIN))
    return found


async def _forward(pipeline: Pipeline, dialect: Dialect, call: Call) -> web.StreamResponse:
    body = await call.read_json()
    custom = CustomCalls(body if isinstance(dialect, Chat) else {})
    if isinstance(dialect, Generative) and body.get("stream") is True:
        stream = call.open_stream()
        send = (lambda events: stream.send(custom.relay(events))) if custom.names else stream.send
        await pipeline.run(call.request_for(dialect, body, send))
        return await stream.finish()
    return call.json(custom.whole(await _answer(pipeline, dialect, call, body)))


async def _answer(pipeline: Pipeline, dialect: Dialect, call: Call, body: Json) -> bytes:
    if isinstance(dialect, Embeddings | Rerank) and Cut.asked_by(body):
        return await cut_to_fit(lambda each: pipeline.run(call.request_for(dialect, each)), body)
    return await pipeline.run(call.request_for(dialect, body))


async def _cohere_rerank(pipeline: Pipeline, probed: TTLCache[str, bool], call: Call) -> web.StreamResponse:
    """As at Cohere, long documents are cut, and scores lie between 0 and 1."""
    body, record = without(await call.read_json(), "texts"), call.observation.record
    if body.get("max_tokens_per_doc") is None:
        body["max_tokens_per_doc"] = COHERE_TOKENS_PER_DOCUMENT
    answer = orjson.loads(await _answer(pipeline, Rerank(), call, body))
    # Logits may lie between 0 and 1 by chance, but not those of an unrelated pair.
    if (are_logits := _has_logits(answer) or probed.get(record.model)) is None:
        probe = call.request_for(Rerank(), _UNRELATED | {"model": record.model})
        response = await pipeline.run(replace(probe, observation=call.observation.aside()))
        are_logits = probed[record.model] = _has_logits(orjson.loads(response))
    for result in answer["results"] if are_logits else ():
        result["relevance_score"] = (1 + math.tanh(result["relevance_score"] / 2)) / 2  # the sigmoid
    return call.json(answer | {"id": record.id, "meta": {"api_version": {"version": "2"}}})


def _has_logits(answer: Json) -> bool:
    return any(not 0 <= each["relevance_score"] <= 1 for each in answer["results"])


async def _pass(pipeline: Pipeline, opening: str | None, call: Call) -> web.StreamResponse:
    request = call.request
    if opening and opening not in call.settings.open:
        raise GatewayError(Code.FORBIDDEN, f"this route is closed; add `{opening}` to `open` in the config")
    query = {"action": request.query["action"]} if "action" in request.query else {}
    dialect = lookups.Passthrough(call.observation.record.api, request.method, request.path, query)
    passed = call.request_for(dialect, {"model": request.query.get("model")}, payload=await call.read())
    return call.json(await pipeline.run(passed))
