"""One chat request, sent in any of the four APIs, and its answer read back into one form."""

import json
from dataclasses import dataclass, field

import httpx

APIS = ("chat", "responses", "messages", "ollama")
PATHS = dict(zip(APIS, ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"), strict=True))


@dataclass
class Said:
    headers: httpx.Headers
    status: int
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments as text]
    cut: bool | None = None  # None until the answer has ended
    error: object = None
    model: str | None = None
    generated: int | None = None


def ask(served, api, body, on_event=lambda said: None, headers=None):
    """`body` is a chat request, with an output schema under `schema`."""
    request = _REQUESTS[api]({"stream": False} | body)
    with served.http.stream("POST", PATHS[api], json=request, headers=headers) as response:
        said, pending = Said(response.headers, response.status_code), ""
        for chunk in response.iter_text():
            *lines, pending = (pending + chunk).split("\n")
            for line in lines:
                _take(api, said, line)
            on_event(said)
        _take(api, said, pending)
    return said


def read_response(api, response):
    said = Said(response.headers, response.status_code)
    for line in response.text.split("\n"):
        _take(api, said, line)
    return said


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters},
    }


def _take(api, said, line):
    if (line := line.removeprefix("data: ")).startswith("{"):
        event = json.loads(line)
        said.error = said.error or event.get("error")
        said.model = said.model or event.get("model")
        if not said.error:
            _READERS[api](said, event)


def _others(body, *translated):
    return {
        key: value for key, value in body.items() if key not in ("messages", "tools", "schema", *translated)
    }


def _functions(message):
    return [
        (each["id"], each["function"]["name"], each["function"]["arguments"])
        for each in message.get("tool_calls", ())
    ]


def _as_chat(body):
    request = {key: value for key, value in body.items() if key != "schema"}
    if "schema" in body:
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": body["schema"]}}
    return request | {"stream_options": {"include_usage": True}}


def _as_responses(body):
    items = []
    for message in body["messages"]:
        content = message["content"]
        if isinstance(content, list):
            content = [part | {"type": "input_text"} for part in content]
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
            )
        elif content or "tool_calls" not in message:
            items.append({"role": message["role"], "content": content})
        for call_id, name, arguments in _functions(message):
            items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
    return _others(body, "max_tokens", "reasoning_effort") | {
        "input": items,
        "tools": [{"type": "function"} | each["function"] for each in body.get("tools", ())],
        "max_output_tokens": body.get("max_tokens"),
        "reasoning": {"effort": body.get("reasoning_effort")},
        "text": {"format": {"type": "json_schema", "schema": body["schema"]}} if "schema" in body else None,
    }


def _as_messages(body):
    messages = []
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            role, content = "user", [result]
        elif calls := _functions(message):
            content = [{"type": "text", "text": content}] if content else []
            content += [{"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in calls]
        messages.append({"role": "system" if role == "developer" else role, "content": content})
    functions, effort = [each["function"] for each in body.get("tools", ())], body.get("reasoning_effort")
    output = {"format": {"type": "json_schema", "schema": body["schema"]}} if "schema" in body else {}
    return _others(body, "reasoning_effort") | {
        "messages": messages,
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ],
        "tool_choice": {"type": "any"} if body.get("tool_choice") == "required" else None,
        "thinking": {"type": "disabled"} if effort == "none" else None,
        "output_config": output | ({} if effort == "none" else {"effort": effort}),
    }


def _as_ollama(body):
    def restated(message):
        content = message["content"]
        calls = [
            {"id": i, "function": {"name": n, "arguments": json.loads(a)}} for i, n, a in _functions(message)
        ]
        text = "\n".join(part["text"] for part in content) if isinstance(content, list) else content
        role = "system" if message["role"] == "developer" else message["role"]
        return message | {"role": role, "content": text} | ({"tool_calls": calls} if calls else {})

    options = {key: body.get(key) for key in ("temperature", "seed")} | {
        "num_predict": body.get("max_tokens")
    }
    effort = body.get("reasoning_effort")
    return _others(body) | {
        "messages": list(map(restated, body["messages"])),
        "tools": body.get("tools"),
        "format": body.get("schema"),
        "think": False if effort == "none" else effort,
        "options": options,
    }


def _read_chat(said, event):
    said.generated = (event.get("usage") or {}).get("completion_tokens", said.generated)
    for choice in event["choices"]:
        delta = choice.get("delta") or choice.get("message") or {}
        said.text += delta.get("content") or ""
        said.reasoning += delta.get("reasoning_content") or ""
        for function in (each["function"] for each in delta.get("tool_calls") or ()):
            said.calls += [[function["name"], ""]] if function.get("name") else []
            said.calls[-1][1] += function.get("arguments") or ""
        if choice.get("finish_reason"):
            said.cut = choice["finish_reason"] == "length"


def _read_responses(said, event):
    said.text += event["delta"] if event.get("type") == "response.output_text.delta" else ""
    said.reasoning += event["delta"] if event.get("type") == "response.reasoning_text.delta" else ""
    response = event.get("response", event)
    if response.get("status") in ("completed", "incomplete"):
        said.cut, said.generated = response["status"] == "incomplete", response["usage"]["output_tokens"]
        said.model = response["model"]
        texts = {
            item["type"]: item["content"][0]["text"] for item in response["output"] if item.get("content")
        }
        whole = texts.get("message", ""), texts.get("reasoning", "")
        assert response is event or whole == (said.text, said.reasoning)
        said.text, said.reasoning = whole
        said.calls = [[item["name"], item["arguments"]] for item in response["output"] if "arguments" in item]


def _read_messages(said, event):
    delta, whole = event.get("delta", {}), event["type"] == "message"
    said.model = said.model or event.get("message", {}).get("model")
    for block in event["content"] if whole else [event.get("content_block", delta)]:
        said.text += block.get("text", "")
        said.reasoning += block.get("thinking", "")
        if block.get("type") == "tool_use":
            said.calls.append([block["name"], json.dumps(block["input"]) if whole else ""])
        if "partial_json" in block:
            said.calls[-1][1] += block["partial_json"]
    if reason := event.get("stop_reason") or delta.get("stop_reason"):
        said.cut, said.generated = reason == "max_tokens", event["usage"]["output_tokens"]


def _read_ollama(said, event):
    message = event["message"]
    said.text += message["content"]
    said.reasoning += message.get("thinking", "")
    functions = [each["function"] for each in message.get("tool_calls", ())]
    said.calls += [[each["name"], json.dumps(each["arguments"])] for each in functions]
    if event["done"]:
        said.cut, said.generated = event["done_reason"] == "length", event["eval_count"]


_REQUESTS = dict(zip(APIS, (_as_chat, _as_responses, _as_messages, _as_ollama), strict=True))
_READERS = dict(zip(APIS, (_read_chat, _read_responses, _read_messages, _read_ollama), strict=True))
