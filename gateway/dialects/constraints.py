"""Finds the constraints in a request, and puts each where llama-server will not overlook it."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from gateway.core.edits import JsonPath, without
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.fields import one_of, optional, wrong

_FORMATS = ("text", "json_object", "json_schema")
_WRAPPER_KEYS = frozenset({"name", "description", "strict", "schema"})
# Constraints as other servers spell them. Passed through, they would give an unconstrained 200.
_NOT_HONOURED = {
    "functions": "`tools` and `tool_choice`",
    "guided_json": "`response_format`",
    **dict.fromkeys(("guided_grammar", "guided_regex", "guided_choice", "structured_outputs"), "`grammar`"),
}
KEYS = frozenset({"grammar", "json_schema", "response_format", *_NOT_HONOURED})  # all that this module reads


@dataclass(frozen=True, slots=True)
class SchemaSite:
    """A schema and its place in the body, which its rewrite is to take."""

    schema: Any
    path: JsonPath
    param: str  # where the client had it
    strict: bool = True  # whether output is verified against it


@dataclass(frozen=True, slots=True)
class Constraints:
    """The grammar, output schema and tools of a request. It refuses those that conflict."""

    grammar: str | None = None
    output: SchemaSite | None = None
    tools: dict[str, SchemaSite] = field(default_factory=dict)  # by name
    may_call: bool = False
    must_call: bool = False

    def __post_init__(self) -> None:
        if self.must_call and not self.tools:
            raise invalid("`tool_choice` demands a call, but there is no such tool", "tool_choice")
        if self.grammar and (self.output or self.may_call):
            raise conflict("a grammar", "a schema or a format" if self.output else "tools", "grammar")
        if self.output and self.must_call:
            raise conflict("a schema", "a forced tool call", "tool_choice")

    def __bool__(self) -> bool:
        """Whether decoding is constrained."""
        return bool(self.grammar or self.output or self.may_call)


NONE = Constraints()


def conflict(one: str, other: str, param: str) -> GatewayError:
    message = f"{one} cannot be combined with {other}; send one of them"
    return GatewayError(Code.CONFLICTING_CONSTRAINTS, message, param=param)


def find_grammar(body: Json) -> str | None:
    return optional(body, "grammar", str) or None


def find_schema(body: Json) -> tuple[Any, str] | None:
    """The output schema, however it was spelt, and its `param`."""
    for key in _NOT_HONOURED.keys() & body.keys():
        if body[key]:
            raise invalid(f"llama-server would ignore `{key}`; use {_NOT_HONOURED[key]}", key)
    bare = body.get("json_schema")
    spelling = optional(body, "response_format", dict) or {}
    kind = one_of(spelling, "type", _FORMATS, "response_format", "text")
    wrapper = optional(spelling, "json_schema", dict, "response_format")
    if isinstance(bare, dict) and "schema" in bare and bare.keys() <= _WRAPPER_KEYS:
        bare = bare["schema"]  # OpenAI's wrapper, which as a schema would allow anything
    found = [] if bare is None else [(bare, "json_schema")]
    if spelling.get("schema") is not None:
        found.append((spelling["schema"], "response_format.schema"))
    if wrapper and wrapper.get("schema") is not None:
        found.append((wrapper["schema"], "response_format.json_schema.schema"))
    elif wrapper and wrapper.keys() - _WRAPPER_KEYS:
        found.append((wrapper, "response_format.json_schema"))
    if any(schema != found[0][0] for schema, _ in found):
        raise conflict(f"`{found[0][1]}`", f"`{found[-1][1]}`", found[-1][1])
    if not found and kind == "json_schema":
        raise invalid("`response_format.json_schema.schema` is required", "response_format.json_schema")
    if not found and kind == "json_object":
        return {"type": "object"}, "response_format"
    return found[0] if found else None


def read_raw_constraints(body: Json) -> tuple[Json, Constraints]:
    """For the routes without a chat layer, which read a schema only from `json_schema`."""
    found, grammar, body = find_schema(body), find_grammar(body), _unspelt(body)
    if found is None:
        return body, Constraints(grammar)
    schema, param = found
    return body | {"json_schema": schema}, Constraints(grammar, SchemaSite(schema, ("json_schema",), param))


def with_chat_schema(body: Json, found: tuple[Any, str] | None) -> tuple[Json, SchemaSite | None]:
    """The body with what `find_schema` found where the chat layer reads it, and nowhere else."""
    if found is None:
        return _unspelt(body), None
    schema, param = found
    about = _about((body.get("response_format") or {}).get("json_schema"))
    spelling = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema} | about}
    site = SchemaSite(schema, ("response_format", "json_schema", "schema"), param)
    return _unspelt(body) | {"response_format": spelling}, site


def with_format(body: Json, spellings: dict[str, Any]) -> tuple[Json, dict[str, str]]:
    """A chat request with the output format of another API, and what that API calls the schema."""
    for param, spelling in spellings.items():
        spelling = optional({param: spelling}, param, dict) or {"type": "text"}
        if (kind := one_of(spelling, "type", _FORMATS, param)) == "text":
            continue
        if other := find_schema(body):
            raise conflict(f"`{param}`", f"`{other[1]}`", other[1])
        if (schema := spelling.get("schema")) is None and kind == "json_schema":
            raise wrong("schema", "is required", param)
        formatted = {"type": "json_object"} if schema is None else {"type": "json_object", "schema": schema}
        about = _about(spelling) | ({"strict": True} if spelling.get("strict") is True else {})
        formatted |= {"json_schema": about} if about else {}
        names = {"response_format": param, "response_format.schema": f"{param}.schema"}
        return body | {"response_format": formatted}, names
    return body, {}


def _about(wrapper: Json | None) -> Json:
    return {"description": wrapper["description"]} if wrapper and wrapper.get("description") else {}


def schema_note(body: Json) -> str:
    """A read chat's schema for the model, if it has descriptions. llama-server makes only its grammar."""
    wrapper = body["response_format"]["json_schema"]
    schema, about = orjson.dumps(wrapper["schema"]).decode(), wrapper.get("description", "")
    if not about and '"description":"' not in schema:
        return ""
    return f"{about}\nGive your final answer as JSON that follows this schema:\n{schema}".lstrip()


def _unspelt(body: Json) -> Json:
    """An empty grammar goes too: its mere presence makes llama-server ignore a schema."""
    return without(body, "json_schema", "response_format", *(() if body.get("grammar") else ("grammar",)))


def completed(function: Json) -> Json:
    """A tool with a schema and a description: some builds fail on the absence of either."""
    if function.get("parameters") is None:
        function = function | {"parameters": {"type": "object", "properties": {}}}
    return function | {"description": function.get("description") or ""}


def check_prefill(prefill: str, constraints: Constraints) -> None:
    """A schema holds for the whole message, so prose before it cannot be served."""
    start = prefill.lstrip()
    if constraints.output and start and start[0] not in '{["':
        raise conflict("a schema", "an assistant prefill that is not the start of JSON", "messages")
