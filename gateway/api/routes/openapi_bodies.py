"""Schemas of the main routes' request bodies, each with an example that the tests send."""

from typing import Any

from gateway.core.types import Json


def _field(kind: str, description: str = "", **more: Any) -> Json:
    """`kind` may list several types, as in "string array"."""
    types = kind.split()
    about = {"description": description} if description else {}
    return {"type": types if len(types) > 1 else kind, **about, **more}


def _list(description: str = "", /, **properties: Json) -> Json:
    return _field("array", description, items={"type": "object", "properties": properties})


def _body(required: str, example: Json, **properties: Json) -> Json:
    model = _field("string", "A name or an alias. It may be left out if only one model is of the right kind.")
    return {
        "type": "object",
        "required": required.split(),
        "properties": {"model": model, **properties},
        "examples": [example],
    }


_TEXT, _FLAG, _INTEGER, _NUMBER = (_field(kind) for kind in ("string", "boolean", "integer", "number"))
_TEXTS = _field("array", items=_TEXT)
_SCHEMA = _field("object boolean", "A JSON Schema")
_GRAMMAR = _field("string", "A GBNF grammar. It cannot be combined with a schema or with tools.")
_LIMIT = _field("integer", "The most tokens to generate. It may exceed the context.")
_PROMPT = _field("string array", "Text, token ids, or a list of both")
_INPUT = _field("string array", "One input, or a list of them")
_SAMPLING = {"stream": _FLAG, "temperature": _NUMBER, "top_p": _NUMBER, "top_k": _INTEGER}
_DECODING = _SAMPLING | {"seed": _INTEGER, "stop": _field("string array"), "grammar": _GRAMMAR}
_FORMATS = _field("string", enum=["text", "json_object", "json_schema"])
_FORMAT = _field("object", properties={"type": _FORMATS, "schema": _SCHEMA})
_EFFORT = _field("string", enum=["none", "minimal", "low", "medium", "high", "xhigh", "max"])
_RESPONSE_FORMAT = _field(
    "object", properties={"type": _FORMATS, "json_schema": _field("object", properties={"schema": _SCHEMA})}
)
_FUNCTION = {"name": _TEXT, "description": _TEXT, "parameters": _SCHEMA}
_STRICT = _field("boolean", "Whether a call's arguments are verified against the whole schema")
_CHAT_TOOLS = _list(type=_TEXT, function=_field("object", properties=_FUNCTION | {"strict": _STRICT}))
_MESSAGES = _list(role=_TEXT, content=_field("string array null"))
_DROPPED = "Tools that the vendor would run are dropped, and named in the header X-Gateway-Dropped-Tools."
_CUT = {"truncate_prompt_tokens": _INTEGER, "truncation_side": _field("string", enum=["right", "left"])}
_ANTHROPIC = {
    "messages": _MESSAGES,
    "system": _field("string array"),
    "tools": _list(_DROPPED, name=_TEXT, description=_TEXT, input_schema=_SCHEMA, strict=_STRICT),
    "tool_choice": _field(
        "object", properties={"type": _field("string", enum=["auto", "any", "tool", "none"]), "name": _TEXT}
    ),
}
_KEEP_ALIVE = _field(
    "string number", "Seconds or a duration such as 5m; 0 unloads, a negative one is for ever"
)
_OLLAMA = {
    "stream": _field("boolean", default=True),
    "format": _field("string object", '"json", or a JSON Schema'),
    "grammar": _GRAMMAR,
    "options": _field("object", "Sampler settings, such as temperature and num_predict"),
    "think": _field("boolean string"),
    "keep_alive": _KEEP_ALIVE,
}

_HELLO = {"model": "chat", "messages": [{"role": "user", "content": "Say hello."}]}
_ONCE = {"model": "chat", "prompt": "Once upon a time"}
_SHORT = {"stream": False, "options": {"num_predict": 8}}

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
        "messages",
        _HELLO | {"max_tokens": 8},
        messages=_MESSAGES,
        max_tokens=_LIMIT,
        n=_INTEGER,
        reasoning_effort=_EFFORT,
        response_format=_RESPONSE_FORMAT,
        tools=_CHAT_TOOLS,
        tool_choice=_field("string object", "auto, none, required, or one function"),
        **_DECODING,
    ),
    "/v1/chat/completions/input_tokens": _body("messages", _HELLO, messages=_MESSAGES, tools=_CHAT_TOOLS),
    "/v1/completions": _body(
        "prompt",
        _ONCE | {"max_tokens": 8},
        prompt=_PROMPT,
        max_tokens=_LIMIT,
        json_schema=_SCHEMA,
        **_DECODING,
    ),
    "/v1/responses": _body(
        "input",
        {"model": "chat", "input": "Say hello.", "max_output_tokens": 8},
        input=_field("string array"),
        previous_response_id=_TEXT,
        store=_field("boolean", default=True),
        instructions=_TEXT,
        reasoning=_field("object", properties={"effort": _EFFORT}),
        max_output_tokens=_LIMIT,
        text=_field("object", properties={"format": _FORMAT}),
        tools=_list(_DROPPED, type=_TEXT, strict=_STRICT | {"default": True}, **_FUNCTION),
        tool_choice=_field("string object", "auto, none, required, one function, or allowed_tools"),
        **_DECODING,
    ),
    "/v1/responses/input_tokens": _body(
        "input", {"model": "chat", "input": "Hi"}, input=_field("string array")
    ),
    "/v1/messages": _body(
        "messages",
        _HELLO | {"max_tokens": 8},
        max_tokens=_LIMIT,
        stop_sequences=_TEXTS,
        thinking=_field("object", properties={"type": _TEXT, "budget_tokens": _INTEGER}),
        output_config=_field("object", properties={"effort": _EFFORT, "format": _FORMAT}),
        **_ANTHROPIC,
        **_SAMPLING,
    ),
    "/v1/messages/count_tokens": _body("messages", _HELLO, **_ANTHROPIC),
    "/v1/embeddings": _body(
        "input",
        {"model": "embed", "input": ["A cat.", "A dog."]},
        input=_INPUT,
        dimensions=_INTEGER,
        encoding_format=_field("string", enum=["float", "base64"]),
        **_CUT,
    ),
    "/v1/rerank": _body(
        "query documents",
        {"model": "rerank", "query": "Who purrs?", "documents": ["A cat.", "A dog."]},
        query=_TEXT,
        documents=_field("array", items={"type": ["string", "object"], "properties": {"text": _TEXT}}),
        return_documents=_FLAG,
        top_n=_INTEGER,
        max_tokens_per_doc=_INTEGER,
        max_tokens_per_query=_INTEGER,
        **_CUT,
    ),
    "/v2/rerank": _body(
        "query documents",
        {"model": "rerank", "query": "Who purrs?", "documents": ["A cat.", "A dog."]},
        query=_TEXT,
        documents=_field("array", items=_TEXT),
        top_n=_INTEGER,
        max_tokens_per_doc=_field("integer", default=4096),
    ),
    "/completion": _body(
        "prompt", _ONCE | {"n_predict": 8}, prompt=_PROMPT, n_predict=_LIMIT, json_schema=_SCHEMA, **_DECODING
    ),
    "/infill": _body(
        "input_prefix input_suffix",
        {"model": "coder", "input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 8},
        input_prefix=_TEXT,
        input_suffix=_TEXT,
        n_predict=_LIMIT,
        **_DECODING,
    ),
    "/tokenize": _body("", {"model": "chat", "content": "Hello"}, content=_TEXT, add_special=_FLAG),
    "/detokenize": _body(
        "tokens", {"model": "chat", "tokens": [19556]}, tokens=_field("array", items=_INTEGER)
    ),
    "/apply-template": _body("messages", _HELLO, messages=_MESSAGES, tools=_CHAT_TOOLS),
    "/grammar": _body(
        "",
        {"model": "chat", "grammar": 'root ::= "yes" | "no"', "samples": ["yes", "maybe"]},
        grammar=_GRAMMAR,
        json_schema=_SCHEMA,
        samples=_field("array", "Texts to test against the grammar or the schema"),
    ),
    "/api/chat": _body("", _HELLO | _SHORT, messages=_MESSAGES, tools=_CHAT_TOOLS, **_OLLAMA),
    "/api/generate": _body(
        "", _ONCE | _SHORT, prompt=_TEXT, system=_TEXT, suffix=_TEXT, raw=_FLAG, images=_TEXTS, **_OLLAMA
    ),
    "/api/embed": _body(
        "",
        {"model": "embed", "input": ["A cat.", "A dog."]},
        input=_INPUT,
        dimensions=_INTEGER,
        truncate=_field("boolean", default=True),
        keep_alive=_KEEP_ALIVE,
    ),
    "/api/embeddings": _body(
        "", {"model": "embed", "prompt": "A cat."}, prompt=_TEXT, keep_alive=_KEEP_ALIVE
    ),
    "/api/show": _body("model", {"model": "chat"}),
    "/api/pull": _body("model", {"model": "chat", "stream": False}, stream=_field("boolean", default=True)),
    "/admin/load": _body("model", {"model": "chat"}),
    "/admin/unload": _body("model", {"model": "rerank"}),
}
