"""The routes that reach a backend as they are."""

from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.core.errors import Code, GatewayError
from gateway.dialects import lookups
from gateway.dialects.base import Dialect, Generative
from gateway.dialects.chat import Chat
from gateway.dialects.completions import Completions, Infill, Native
from gateway.dialects.framing import LLAMA
from gateway.dialects.vectors import Embeddings, NativeEmbeddings, Rerank
from gateway.pipeline import Pipeline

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


def routes(pipeline: Pipeline) -> list[Route]:
    found = [
        Route("POST", each.path, partial(_forward, pipeline, each), summary, each.api, each.framing)
        for each, summary in DIALECTS.items()
    ]
    props = partial(_pass, pipeline, None)
    found.append(Route("GET", "/props", props, "A backend's properties", "props", LLAMA))
    for name, method, path, summary in _CLOSED:
        found.append(Route(method, path, partial(_pass, pipeline, name), summary, name, LLAMA, Gate.ADMIN))
    return found


async def _forward(pipeline: Pipeline, dialect: Dialect, call: Call) -> web.StreamResponse:
    body = await call.read_json()
    if isinstance(dialect, Generative) and body.get("stream") is True:
        stream = call.open_stream()
        await pipeline.run(call.request_for(dialect, body, stream.send))
        return await stream.finish()
    return call.json(await pipeline.run(call.request_for(dialect, body)))


async def _pass(pipeline: Pipeline, opening: str | None, call: Call) -> web.StreamResponse:
    request = call.request
    if opening and opening not in call.settings.open:
        raise GatewayError(Code.FORBIDDEN, f"this route is closed; add `{opening}` to `open` in the config")
    query = {"action": request.query["action"]} if "action" in request.query else {}
    dialect = lookups.Passthrough(call.observation.record.api, request.method, request.path, query)
    passed = call.request_for(dialect, {"model": request.query.get("model")}, payload=await call.read())
    return call.json(await pipeline.run(passed))
