"""The instructions and the input items of a Responses request, as chat messages."""

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import custom_tools, translation
from gateway.dialects.fields import objects, one_of, optional, required, wrong
from gateway.dialects.responses.tools import BUILT_IN, SEARCH, found_by_search, function_name
from gateway.dialects.translation import UNREAD_FILE, as_parts, image_part, text_part, tool_call

_ROLES = ("user", "assistant", "system", "developer")
# Where a part has its text. What a local model wrote for another agent is not in fact encrypted.
_TEXTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXTS |= {"encrypted_content": "encrypted_content"}
_CALLS = ("function_call", "custom_tool_call")
_BUILT_IN_CALLS = {f"{name}_call": name for name in BUILT_IN}
_RESULTS = ("tool_search_output", *(f"{call}_output" for call in (*_CALLS, *_BUILT_IN_CALLS)))
SUMMARY = "llama-gateway:v1:"  # opens a compaction's `encrypted_content`; the rest is plain text


def items(request: Json) -> list[Json]:
    text = request.get("input")
    return [{"role": "user", "content": text}] if isinstance(text, str) else objects(request, "input")


def messages(request: Json, left_out: set[str]) -> list[Json]:
    """Adds to `left_out` the types of the items and parts that the model does not get."""
    found: list[Json] = []
    for at, item in enumerate(items(request)):
        if message := _message(item, f"input[{at}]", left_out):
            _append(found, message)
    if not found:
        raise wrong("input", "must be a string, or a list with at least one message")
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


def _message(item: Json, param: str, left_out: set[str]) -> Json | None:
    kind = optional(item, "type", str, param) or "message"
    if item.get("agent"):  # whose item it is, among several agents
        left_out.add("agent")
    if kind == "message":
        role = one_of(item, "role", _ROLES, param)
        return {"role": role, "content": _content(item, "content", param, left_out)}
    if kind == "agent_message":
        about = text_part(f"[From agent {item.get('author')} to {item.get('recipient') or 'you'}]")
        return {"role": "user", "content": [about, *as_parts(_content(item, "content", param, left_out))]}
    if kind == "compaction":
        if not (summary := required(item, "encrypted_content", str, param)).startswith(SUMMARY):
            raise invalid(f"`{param}` was compacted by another server, and only that one can read it", param)
        return translation.summary_message(summary.removeprefix(SUMMARY))
    if kind in ("additional_tools", "configuration_update"):
        return None
    # A search that the vendor ran has no id, and leaves only its tools.
    hosted = kind.startswith(SEARCH) and not item.get("call_id")
    if not hosted and (kind in _CALLS or kind in _BUILT_IN_CALLS):
        return {"role": "assistant", "content": "", "tool_calls": [_call(item, param)]}
    if not hosted and kind in _RESULTS:
        key = "id" if kind == "local_shell_call_output" and not item.get("call_id") else "call_id"
        call_id = required(item, key, str, param)
        return {"role": "tool", "tool_call_id": call_id, "content": _result(item, param, left_out)}
    if kind == "reasoning":
        # Reasoning that comes back encrypted or as a summary holds nothing that a local model wrote.
        parts = objects(item, "content", param)
        if thought := "".join(required(part, "text", str, f"{param}.content[]") for part in parts):
            return {"role": "assistant", "content": "", "reasoning_content": thought}
    elif kind == "compaction_trigger":
        raise invalid("`compaction_trigger` is not offered; use /v1/responses/compact", f"{param}.type")
    elif not (hosted or kind.endswith("_call") or item.get("id") or item.get("call_id")):
        raise wrong("type", "is not the type of an input item", param)
    left_out.add(kind)  # the record of something that the vendor did, such as a web search
    return None


def _call(item: Json, param: str) -> Json:
    call_id = required(item, "call_id", str, param)
    if name := _BUILT_IN_CALLS.get(item["type"]):
        return tool_call(call_id, name, item.get(BUILT_IN[name]) or {})
    name = function_name(required(item, "name", str, param), optional(item, "namespace", str, param))
    if item["type"] == "custom_tool_call":
        return tool_call(call_id, name, custom_tools.arguments(item, param))
    return tool_call(call_id, name, optional(item, "arguments", str, param) or "")


def _result(item: Json, param: str, left_out: set[str]) -> str | list[Json]:
    match item["type"]:
        case "tool_search_output":
            found = found_by_search(item, param)
            return "\n".join(map(translation.now_callable, found)) or "No tool was found."
        case "shell_call_output":
            return orjson.dumps(objects(item, "output", param)).decode()
        case "apply_patch_call_output":
            return "\n".join(str(item[key]) for key in ("status", "output") if item.get(key))
    return _content(item, "output", param, left_out)


def _content(item: Json, key: str, param: str, left_out: set[str]) -> str | list[Json]:
    if isinstance(text := item.get(key), str):
        return text
    required(item, key, list, param)
    return [_part(part, item.get("role"), f"{param}.{key}", left_out) for part in objects(item, key, param)]


def _part(part: Json, role: str | None, param: str, left_out: set[str]) -> Json:
    kind = required(part, "type", str, f"{param}[]")
    if part.get("annotations"):
        left_out.add("annotations")
    if kind in _TEXTS:
        return text_part(required(part, _TEXTS[kind], str, f"{param}[]"))
    if kind in ("input_file", "input_audio") and role is None:  # in a tool's result
        left_out.add(kind)
        return text_part(UNREAD_FILE)
    if kind != "input_image" or role == "assistant":
        raise invalid(f"`{param}` may hold only text and input images; send a file's text", param)
    return image_part(required(part, "image_url", str, f"{param}[]"))
