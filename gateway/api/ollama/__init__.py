"""Ollama's API. Requests are translated, and then take the same pipeline as any other."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Handler, Route
from gateway.api.ollama import embeddings, generation
from gateway.api.ollama.call import OllamaCall
from gateway.api.ollama.library import ChangeRoutes
from gateway.api.ollama.models import ModelRoutes
from gateway.core.errors import Code, GatewayError
from gateway.dialects.framing import OLLAMA
from gateway.fleet.base import Fleet
from gateway.pipeline import Pipeline

# The release of Ollama whose API this is. Clients turn features on by it.
VERSION = "0.24.0"


def routes(pipeline: Pipeline, fleet: Fleet) -> list[Route]:
    def reading(handler: Callable[[OllamaCall], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(call: Call) -> web.StreamResponse:
            return await handler(OllamaCall(pipeline, fleet, call, await call.read_json()))

        return handle

    models, route = ModelRoutes(fleet), partial(Route, api="ollama", framing=OLLAMA)
    changes, admin = ChangeRoutes(fleet), partial(route, gate=Gate.ADMIN)
    chat, generate = reading(generation.chat), reading(generation.generate)
    embed, embed_one = reading(embeddings.embed), reading(embeddings.embed_one)
    reads, release = ("GET", "HEAD"), "The release of Ollama whose API this is"
    return [
        route("POST", "/api/chat", chat, "Ollama's chat", api="ollama_chat"),
        route("POST", "/api/generate", generate, "Ollama's completion", api="ollama_generate"),
        route("POST", "/api/embed", embed, "Ollama's embeddings", api="ollama_embed"),
        route("POST", "/api/embeddings", embed_one, "Ollama's older embeddings", api="ollama_embed"),
        route("GET", "/api/tags", models.tags, "The models that this key may use", gate=Gate.LOOK),
        route("GET", "/api/ps", models.ps, "Those of them that are loaded", gate=Gate.LOOK),
        route("GET", "/api/status", _status, "Says that there is no cloud", gate=Gate.LOOK),
        route("POST", "/api/show", models.show, "One model's details", gate=Gate.LOOK),
        admin("POST", "/api/pull", changes.pull, "Download a model, and add it"),
        admin(
            "POST", "/api/create", changes.create, "Add a model that is made from another, or from uploads"
        ),
        admin("POST", "/api/blobs/{digest}", changes.upload, "Upload a GGUF"),
        admin("HEAD", "/api/blobs/{digest}", changes.has_blob, "Whether it was uploaded"),
        admin("POST", "/api/copy", changes.copy, "Add a model under another name"),
        admin("DELETE", "/api/delete", changes.delete, "Remove an added model, and free its files"),
        *(route(each, "/", _heartbeat, "What Ollama's clients ask first", gate=Gate.OPEN) for each in reads),
        *(route(each, "/api/version", _version, release, gate=Gate.OPEN) for each in reads),
        route("POST", "/api/push", _refuse_push, "Not offered", gate=Gate.LOOK),
    ]


async def _heartbeat(call: Call) -> web.Response:
    return web.Response(text="Ollama is running", headers=call.headers)  # some clients compare the text


async def _status(call: Call) -> web.Response:
    return call.json({"cloud": {"disabled": True, "source": "config"}})


async def _version(call: Call) -> web.Response:
    return call.json({"version": VERSION})


async def _refuse_push(call: Call) -> web.Response:
    raise GatewayError(
        Code.UNSUPPORTED_BY_BACKEND, "llama-gateway does not push; upload the GGUF file yourself"
    )
