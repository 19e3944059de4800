"""The OpenAPI document, made from the route table."""

import re
from collections.abc import Sequence
from importlib.metadata import version

import orjson
from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.routes.openapi_bodies import BODIES, QUERIES
from gateway.core.errors import Code
from gateway.core.types import Json
from gateway.dialects.framing import ANTHROPIC, LLAMA, OLLAMA

_VARIABLE = re.compile(r"\{(\w+)(?::[^}]*)?\}")
_KEYS: list[Json] = [{"bearer": []}, {"apiKey": []}]
_DESCRIPTION = (
    "One pool of llama.cpp servers behind the OpenAI, Anthropic, Ollama and llama.cpp APIs. A request body "
    "lists the main fields; those of the original API and llama-server's sampler settings pass too. "
    "Keys are needed once the config sets any."
)
_MEDIA_TYPES = {"/": "text/plain", "/metrics": "text/plain", "/ui/{name}": "*/*"}
_MEDIA_TYPES |= {"/ui": "text/html", "/ui/": "text/html"}


def route(routes: Sequence[Route]) -> Route:
    async def serve(call: Call) -> web.Response:
        return call.json(encoded)

    own = Route("GET", "/openapi.json", serve, "This document", gate=Gate.OPEN)
    encoded = orjson.dumps(document([*routes, own]))
    return own


def document(routes: Sequence[Route]) -> Json:
    paths: dict[str, Json] = {}
    for each in routes:
        path = _VARIABLE.sub(r"{\1}", each.path)
        paths.setdefault(path, {})[each.method.lower()] = _operation(each, path)
    errors = _error_schemas()
    failure = "A failure. Once a stream has begun, this is its last event, with `status` added."
    return {
        "openapi": "3.1.0",
        "info": {"title": "llama-gateway", "version": version("llama-gateway"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "schemas": {"ErrorCode": _code_schema(), **errors},
            "responses": {
                name: {"description": failure, "content": {"application/json": {"schema": _ref(name)}}}
                for name in errors
            },
        },
    }


def _operation(each: Route, path: str) -> Json:
    body = BODIES.get(path) if each.method == "POST" else None
    content: Json = {_MEDIA_TYPES.get(path, "application/json"): {}}
    if body and "stream" in body["properties"]:
        content[each.framing.content_type] = {}
    family = {LLAMA: "Llama", ANTHROPIC: "Anthropic", OLLAMA: "Ollama"}.get(each.framing, "OpenAI")
    own = family == "OpenAI" and not path.startswith("/v1/")
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", f"{each.method.lower()}{path}"),
        "summary": each.summary,
        "tags": ["Gateway" if own else "llama.cpp" if family == "Llama" else family],
        # /metrics checks keys itself, since the config can open it.
        "security": [] if each.gate is Gate.OPEN and path != "/metrics" else _KEYS,
        "parameters": [
            *(_parameter(name, "path") for name in _VARIABLE.findall(path)),
            *(_parameter(name, "query") for name in QUERIES.get(path, ())),
        ],
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"$ref": f"#/components/responses/{family}Error"},
        },
    }
    if each.gate is Gate.ADMIN:
        operation["description"] = "Needs a key with `admin: true`."
    if body:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return operation


def _parameter(name: str, place: str) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _code_schema() -> Json:
    table = "| Code | Status |\n|---|---|\n" + "\n".join(f"| `{code}` | {code.status} |" for code in Code)
    return {"type": "string", "enum": [code.value for code in Code], "description": table}


def _error_schemas() -> Json:
    text, code = {"type": "string"}, _ref("ErrorCode")
    details = {
        "param": {"type": ["string", "null"], "description": "The field at fault"},
        "line": {"type": "integer", "description": "In a grammar"},
        "column": {"type": "integer", "description": "In a grammar"},
        "pointer": {"type": "string", "description": "A JSON pointer into a schema or an answer"},
        "n_prompt_tokens": {"type": ["integer", "null"]},
        "n_ctx": {"type": "integer"},
    }

    def holding(needed: Json, others: Json | None = None) -> Json:
        return {"type": "object", "required": list(needed), "properties": needed | (others or {})}

    fields = {"message": text, "type": text, "code": code}
    status = {"type": "integer", "description": "The HTTP status"}
    return {
        "OpenAIError": holding({"error": holding(fields, details)}),
        "AnthropicError": holding({"type": {"const": "error"}, "error": holding(fields, details)}),
        "LlamaError": holding({"error": holding(fields | {"code": status, "reason": code}, details)}),
        "OllamaError": holding({"error": text, "code": code}, details),
    }
