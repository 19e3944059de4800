"""Schemas of the main routes' request bodies, each with an example that the tests send."""

from typing import Any

from gateway.core.types import Json
from gateway.dialects.thinking import EFFORTS


def _field(kind: str, description: str = "", **more: Any) -> Json:
    """`kind` may list several types, as in "string array"."""
    types = kind.split()
    about = {"description": description} if description else {}
    return {"type": types if len(types) > 1 else kind, **about, **more}


def _object(**properties: Json) -> Json:
    return _field("object", properties=properties)


def _words(words: str) -> Json:
    return _field("string", enum=words.split())


def _body(names: str, example: Json, **others: Json) -> Json:
    """`names` are of `_FIELDS`, with a ! after each that is required. `others` are this route's own."""
    required = [name.removesuffix("!") for name in names.split() if name.endswith("!")]
    properties = {name: _FIELDS[name] for name in ("model", *names.replace("!", "").split())}
    example = {"model": "chat"} | example
    return {"type": "object", "required": required, "properties": properties | others, "examples": [example]}


_TEXT, _FLAG, _INTEGER, _NUMBER = (_field(kind) for kind in ("string", "boolean", "integer", "number"))
_TEXTS, _ON = _field("array", items=_TEXT), _field("boolean", default=True)
_SCHEMA = _field("object boolean", "A JSON Schema")
_LIMIT = _field("integer", "The most tokens to generate. It may exceed the context.")
_INPUTS = _field("string array", "One input, or a list of them")
_FORMATS, _EFFORT = _words("text json_object json_schema"), _field("string", enum=list(EFFORTS))
_FORMAT = _object(type=_FORMATS, schema=_SCHEMA)
_STRICT = _field("boolean", "Whether a call's arguments are verified against the whole schema")
_TOOL = {"name": _TEXT, "description": _TEXT, "strict": _STRICT}
_DROPPED = "Tools that the vendor would run are dropped, and named in the header X-Gateway-Dropped-Tools."
_RESPONSES_TOOL = _TOOL | {"type": _TEXT, "parameters": _SCHEMA, "strict": _STRICT | _ON}
_RESPONSES = {
    "tools": _field("array", _DROPPED, items=_object(**_RESPONSES_TOOL)),
    "tool_choice": _field("string object", "auto, none, required, one function, or allowed_tools"),
    "reasoning": _object(effort=_EFFORT),
    "text": _object(format=_FORMAT),
}
_ANTHROPIC = {
    "system": _field("string array"),
    "tools": _field("array", _DROPPED, items=_object(**_TOOL, input_schema=_SCHEMA)),
    "tool_choice": _object(type=_words("auto any tool none"), name=_TEXT),
}
# What a field is, on every route that does not say otherwise.
_FIELDS = {
    **dict.fromkeys(("content", "instructions", "previous_response_id", "query", "suffix", "system"), _TEXT),
    **dict.fromkeys(("dimensions", "n", "seed", "top_k", "top_n", "truncate_prompt_tokens"), _INTEGER),
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), _INTEGER),
    **dict.fromkeys(("add_special", "raw", "return_documents", "stream"), _FLAG),
    **dict.fromkeys(("max_output_tokens", "max_tokens", "n_predict"), _LIMIT),
    **dict.fromkeys(("documents", "images", "stop_sequences"), _TEXTS),
    **dict.fromkeys(("input", "stop"), _field("string array")),
    **dict.fromkeys(("input_prefix", "input_suffix"), _TEXT),
    **dict.fromkeys(("temperature", "top_p"), _NUMBER),
    **dict.fromkeys(("store", "truncate"), _ON),
    "encoding_format": _words("float base64"),
    "format": _field("string object", '"json", or a JSON Schema'),
    "grammar": _field("string", "A GBNF grammar. It cannot be combined with a schema or with tools."),
    "json_schema": _SCHEMA,
    "keep_alive": _field("string number", "Seconds or a duration such as 5m; 0 unloads, below 0 is for ever"),
    "messages": _field("array", items=_object(role=_TEXT, content=_field("string array null"))),
    "model": _field("string", "A name or an alias. It may be left out if only one is of the right kind."),
    "options": _field("object", "Sampler settings, such as temperature and num_predict"),
    "output_config": _object(effort=_EFFORT, format=_FORMAT),
    "prompt": _field("string array", "Text, token ids, or a list of both"),
    "reasoning_effort": _EFFORT,
    "response_format": _object(type=_FORMATS, json_schema=_object(schema=_SCHEMA)),
    "samples": _field("array", "Texts to test against the grammar or the schema"),
    "think": _field("boolean string"),
    "thinking": _object(type=_TEXT, budget_tokens=_INTEGER),
    "tokens": _field("array", items=_INTEGER),
    "tool_choice": _field("string object", "auto, none, required, or one function"),
    "tools": _field("array", items=_object(type=_TEXT, function=_object(**_TOOL, parameters=_SCHEMA))),
    "truncation_side": _words("right left"),
}
_SAMPLING, _CUT = "stream temperature top_p top_k", "truncate_prompt_tokens truncation_side"
_DECODING, _OLLAMA = f"{_SAMPLING} seed stop grammar", "format grammar options think keep_alive"

_HELLO: Json = {"messages": [{"role": "user", "content": "Say hello."}]}
_ONCE: Json = {"prompt": "Once upon a time"}
_SHORT = {"stream": False, "options": {"num_predict": 8}}
_EMBED = {"model": "embed", "input": ["A cat.", "A dog."]}
_RERANK = {"model": "rerank", "query": "Who purrs?", "documents": ["A cat.", "A dog."]}

QUERIES = {
    "/history": ("seconds",),
    "/props": ("model",),
    "/slots": ("model",),
    "/slots/{id}": ("model", "action"),
    "/lora-adapters": ("model",),
    "/requests": ("id", "key", "model", "code", "status", "limit"),
    "/usage": ("since", "key", "model", "format"),
    "/admin/logs": ("model", "lines"),
}
BODIES = {
    "/v1/chat/completions": _body(
        f"messages! max_tokens n reasoning_effort response_format tools tool_choice {_DECODING}",
        _HELLO | {"max_tokens": 8},
    ),
    "/v1/chat/completions/input_tokens": _body("messages! tools", _HELLO),
    "/v1/completions": _body(f"prompt! max_tokens json_schema {_DECODING}", _ONCE | {"max_tokens": 8}),
    "/v1/responses": _body(
        f"input! previous_response_id store instructions max_output_tokens {_DECODING}",
        {"input": "Say hello.", "max_output_tokens": 8},
        **_RESPONSES,
    ),
    "/v1/responses/input_tokens": _body("input!", {"input": "Hi"}),
    "/v1/messages": _body(
        f"messages! max_tokens stop_sequences thinking output_config {_SAMPLING}",
        _HELLO | {"max_tokens": 8},
        **_ANTHROPIC,
    ),
    "/v1/messages/count_tokens": _body("messages!", _HELLO, **_ANTHROPIC),
    "/v1/embeddings": _body(f"input! dimensions encoding_format {_CUT}", _EMBED, input=_INPUTS),
    "/v1/rerank": _body(
        f"query! documents! return_documents top_n max_tokens_per_doc max_tokens_per_query {_CUT}",
        _RERANK,
        documents=_field("array", items=_field("string object", properties={"text": _TEXT})),
    ),
    "/v2/rerank": _body("query! documents! top_n", _RERANK, max_tokens_per_doc=_INTEGER | {"default": 4096}),
    "/completion": _body(f"prompt! n_predict json_schema {_DECODING}", _ONCE | {"n_predict": 8}),
    "/infill": _body(
        f"input_prefix! input_suffix! n_predict {_DECODING}",
        {"model": "coder", "input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 8},
    ),
    "/tokenize": _body("content add_special", {"content": "Hello"}),
    "/detokenize": _body("tokens!", {"tokens": [19556]}),
    "/apply-template": _body("messages! tools", _HELLO),
    "/grammar": _body(
        "grammar json_schema samples", {"grammar": 'root ::= "yes" | "no"', "samples": ["yes", "maybe"]}
    ),
    "/api/chat": _body(f"messages tools {_OLLAMA}", _HELLO | _SHORT, stream=_ON),
    "/api/generate": _body(f"system suffix raw images {_OLLAMA}", _ONCE | _SHORT, prompt=_TEXT, stream=_ON),
    "/api/embed": _body("dimensions truncate keep_alive", _EMBED, input=_INPUTS),
    "/api/embeddings": _body("keep_alive", {"model": "embed", "prompt": "A cat."}, prompt=_TEXT),
    "/api/show": _body("model!", {}),
    "/api/pull": _body("model!", {"stream": False}, stream=_ON),
    "/admin/load": _body("model!", {}),
    "/admin/unload": _body("model!", {"model": "rerank"}),
}
