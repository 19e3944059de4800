"""The instructions and the input items of a Responses request, as chat messages."""

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.responses.tools import SEARCH, found_by_search, function_name
from gateway.dialects.translation import UNREAD_FILE, image_part, now_callable, text_part, tool_call

_ROLES = ("user", "assistant", "system", "developer")
_TEXTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}  # the key, by a part's type
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_SEARCHES = ("tool_search_call", "tool_search_output")


def messages(request: Json) -> list[Json]:
    text = request.get("input")
    items = [{"role": "user", "content": text}] if isinstance(text, str) else objects(request, "input")
    found: list[Json] = []
    for at, item in enumerate(items):
        if message := _message(item, f"input[{at}]"):
            _append(found, message)
    if not found:
        raise invalid("`input` must be a string, or a list with at least one item", "input")
    instructions = optional(request, "instructions", str)
    return [{"role": "system", "content": instructions}, *found] if instructions else found


def _append(found: list[Json], message: Json) -> None:
    """An assistant's turn comes as several items, in this order: its reasoning, its text, its calls."""
    turn = found[-1] if found and found[-1]["role"] == message["role"] == "assistant" else None
    if turn and "tool_calls" in message:
        turn.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif turn and not turn["content"] and "reasoning_content" not in message:
        turn["content"] = message["content"]
    else:
        found.append(message)


def _message(item: Json, param: str) -> Json | None:
    kind = item.get("type") or "message"
    if kind == "message":
        if item.get("role") not in _ROLES:
            raise invalid(f"`{param}.role` must be user, assistant, system or developer", f"{param}.role")
        return {"role": item["role"], "content": _content(item, "content", param)}
    if kind in _CALLS:
        return {"role": "assistant", "content": "", "tool_calls": [_call(item, param)]}
    if kind in _RESULTS:
        call_id = required(item, "call_id", str, f"{param}.call_id")
        return {"role": "tool", "tool_call_id": call_id, "content": _content(item, "output", param)}
    if kind in _SEARCHES:
        return _search(item, param)
    if kind == "reasoning":
        # Reasoning that comes back encrypted or as a summary holds nothing that a local model wrote.
        parts = objects(item, "content", f"{param}.content")
        thought = "".join(required(part, "text", str, f"{param}.content[].text") for part in parts)
        return {"role": "assistant", "content": "", "reasoning_content": thought} if thought else None
    if kind == "additional_tools":
        return None
    kinds = ", ".join(("message", *_CALLS, *_RESULTS, *_SEARCHES, "reasoning"))
    raise invalid(f"`{param}.type` must be one of {kinds} and additional_tools", f"{param}.type")


def _call(item: Json, param: str) -> Json:
    def field(key: str) -> str:
        return optional(item, key, str, f"{param}.{key}") or ""

    call_id, name = (required(item, key, str, f"{param}.{key}") for key in ("call_id", "name"))
    custom = item["type"] == "custom_tool_call"
    arguments = orjson.dumps({"input": field("input")}).decode() if custom else field("arguments")
    return tool_call(call_id, function_name(name, field("namespace")), arguments)


def _search(item: Json, param: str) -> Json | None:
    """A search for tools, or what it found. One that the vendor ran has no id, and leaves only its tools."""
    if not (call_id := optional(item, "call_id", str, f"{param}.call_id")):
        return None
    if item["type"] == "tool_search_call":
        call = tool_call(call_id, SEARCH, orjson.dumps(item.get("arguments") or {}).decode())
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    text = "\n".join(map(now_callable, found_by_search(item, param))) or "No tool was found."
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def _content(item: Json, key: str, param: str) -> str | list[Json]:
    param = f"{param}.{key}"
    if isinstance(text := item.get(key), str):
        return text
    required(item, key, list, param)
    return [_part(part, item.get("role"), param) for part in objects(item, key, param)]


def _part(part: Json, role: str | None, param: str) -> Json:
    kind = required(part, "type", str, f"{param}[].type")
    if kind in _TEXTS:
        return text_part(required(part, _TEXTS[kind], str, f"{param}[].text"))
    if kind == "input_file" and role is None:  # in a tool's result
        return text_part(UNREAD_FILE)
    if kind != "input_image" or role == "assistant":
        raise invalid(f"`{param}` may hold only text and input images; send a file's text", param)
    return image_part(required(part, "image_url", str, f"{param}[].image_url"))
