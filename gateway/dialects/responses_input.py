"""The input items of a Responses request: checked, and rendered as llama-server renders them."""

from collections.abc import Iterator
from itertools import takewhile

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.conversation import whole_arguments
from gateway.dialects.fields import objects, required

_ROLES = ("user", "assistant", "system", "developer")
_TEXTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}  # the key, by a part's type


def read(body: Json) -> list[str]:
    """Leaves `input` as a list of items that all have a type, and returns their media."""
    if isinstance(body.get("input"), str):
        body["input"] = [{"role": "user", "content": body["input"]}]
    items = objects(body, "input")
    media = [url for at, item in enumerate(items) for url in _read_item(item, f"input[{at}]")]
    # Reasoning that comes back encrypted or as a summary holds nothing that a local model wrote.
    body["input"] = [item for item in items if item["type"] != "reasoning" or item.get("content")]
    if not body["input"]:
        raise invalid("`input` must be a string, or a list with at least one item", "input")
    return media


def last_words(items: list[Json]) -> list[Json]:
    """The assistant's items at the end, which llama-server continues."""
    return list(takewhile(_is_assistants, reversed(items)))[::-1]


def prefill(items: list[Json]) -> str:
    messages = [item for item in last_words(items) if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in _chat_parts(item["content"]))


def as_chat(body: Json) -> Json:
    """The chat request that llama-server makes of it, for counting tokens. It must have been `read`."""
    messages: list[Json] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"]})
    for item in body["input"]:
        if item["type"] == "function_call_output":
            output = item["output"]
            content = output if isinstance(output, str) else _chat_parts(output)
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif not _is_assistants(item):
            messages.append({"role": item["role"], "content": _chat_parts(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            _merge(messages[-1], item)
    chat = {key: value for key, value in body.items() if key not in ("input", "instructions")}
    if "tools" in body:
        chat["tools"] = [{"type": "function", "function": tool} for tool in body["tools"]]
    return chat | {"messages": messages}


def _merge(message: Json, item: Json) -> None:
    if item["type"] == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"type": "function", "id": item["call_id"], "function": function}
        message.setdefault("tool_calls", []).append(call)
    elif item["type"] == "reasoning":
        message.setdefault("content", [])
        message["reasoning_content"] = item["content"][0]["text"]
    else:
        message.setdefault("content", []).extend(_chat_parts(item["content"]))


def _is_assistants(item: Json) -> bool:
    return item["type"] in ("function_call", "reasoning") or item.get("role") == "assistant"


def _chat_parts(content: str | list[Json]) -> list[Json]:
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return [{"type": "text", "text": text} for text in texts]


def _read_item(item: Json, param: str) -> Iterator[str]:
    kind = item["type"] = item.get("type") or "message"  # llama-server needs it on an assistant's message
    if kind == "message":
        if item.get("role") not in _ROLES:
            raise invalid(f"`{param}.role` must be user, assistant, system or developer", f"{param}.role")
        yield from _read_content(item, "content", param)
        return
    item.pop("role", None)  # llama-server would take the item for a message
    if kind == "function_call":
        required(item, "call_id", str, f"{param}.call_id")
        required(item, "name", str, f"{param}.name")
        item["arguments"] = whole_arguments(item.get("arguments") or "")
        required(item, "arguments", str, f"{param}.arguments")
    elif kind == "function_call_output":
        required(item, "call_id", str, f"{param}.call_id")
        yield from _read_content(item, "output", param)
    elif kind == "reasoning":
        item["summary"] = []  # it is required, and never read
        for part in objects(item, "content", f"{param}.content"):
            required(part, "text", str, f"{param}.content[].text")
    else:
        message = f"`{param}.type` must be message, function_call, function_call_output or reasoning"
        raise invalid(message, f"{param}.type")


def _read_content(item: Json, key: str, param: str) -> Iterator[str]:
    param = f"{param}.{key}"
    if isinstance(item.get(key), str):
        return
    required(item, key, list, param)
    for part in objects(item, key, param):
        kind = required(part, "type", str, f"{param}[].type")
        if kind in _TEXTS:
            # llama-server takes this type of text in every item, and the others only in some.
            part |= {"type": "input_text", "text": required(part, _TEXTS[kind], str, f"{param}[].text")}
        elif kind == "input_image" and item.get("role") != "assistant":
            yield required(part, "image_url", str, f"{param}[].image_url")
        else:
            raise invalid(f"`{param}` may hold only text and input images; send a file's text", param)
