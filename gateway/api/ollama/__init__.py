"""Ollama's API. Requests are translated, and then take the same pipeline as any other."""

from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.ollama import embeddings, generation
from gateway.api.ollama.models import Models
from gateway.core.errors import Code, GatewayError
from gateway.dialects.framing import OLLAMA
from gateway.fleet.base import Fleet
from gateway.pipeline import Pipeline

# The release of Ollama whose API this is. Clients turn features on by it.
VERSION = "0.24.0"
_NOT_OFFERED = (
    ("POST", "/api/create", "add the model to the config"),
    ("POST", "/api/blobs/{digest}", "add the model to the config"),
    ("HEAD", "/api/blobs/{digest}", "add the model to the config"),
    ("POST", "/api/copy", "give the model an alias in the config"),
    ("POST", "/api/push", "upload the model's GGUF file yourself"),
    ("DELETE", "/api/delete", "remove the model from the config"),
)


def routes(pipeline: Pipeline, fleet: Fleet) -> list[Route]:
    models, route = Models(fleet), partial(Route, api="ollama", framing=OLLAMA)
    chat, generate = (partial(each, pipeline, fleet) for each in (generation.chat, generation.generate))
    embed, embed_one = (partial(each, pipeline, fleet) for each in (embeddings.embed, embeddings.embed_one))
    return [
        route("POST", "/api/chat", chat, "Ollama's chat", api="ollama_chat"),
        route("POST", "/api/generate", generate, "Ollama's completion", api="ollama_generate"),
        route("POST", "/api/embed", embed, "Ollama's embeddings", api="ollama_embed"),
        route("POST", "/api/embeddings", embed_one, "Ollama's older embeddings", api="ollama_embed"),
        route("GET", "/api/tags", models.tags, "The models that this key may use", gate=Gate.LOOK),
        route("GET", "/api/ps", models.ps, "Those of them that are loaded", gate=Gate.LOOK),
        route("POST", "/api/show", models.show, "One model's details", gate=Gate.LOOK),
        route("POST", "/api/pull", models.pull, "Download a model", gate=Gate.ADMIN),
        *(
            route(method, path, handler, summary, gate=Gate.OPEN)
            for method in ("GET", "HEAD")
            for path, handler, summary in (
                ("/", _heartbeat, "What Ollama's clients ask first"),
                ("/api/version", _version, "The release of Ollama whose API this is"),
            )
        ),
        *(
            route(method, path, partial(_refuse, advice), f"Not offered; {advice}", gate=Gate.LOOK)
            for method, path, advice in _NOT_OFFERED
        ),
    ]


async def _heartbeat(call: Call) -> web.Response:
    return web.Response(text="Ollama is running", headers=call.headers)  # some clients compare the text


async def _version(call: Call) -> web.Response:
    return call.json({"version": VERSION})


async def _refuse(advice: str, call: Call) -> web.Response:
    raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"llama-gateway does not offer this route; {advice}")
