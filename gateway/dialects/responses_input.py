"""The input items of a Responses request: checked, and rendered as llama-server renders them."""

from itertools import takewhile

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.conversation import allowance_for_arguments, whole_arguments
from gateway.dialects.fields import objects, optional, required

_ROLES = ("user", "assistant", "system", "developer")
_TEXTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}  # the key, by a part's type


def read(body: Json) -> tuple[list[Json], list[str]]:
    """The input as a list of items that all have a type, and their media."""
    text = body.get("input")
    given = [{"role": "user", "content": text}] if isinstance(text, str) else objects(body, "input")
    history = _History()
    items = [history.item(each, f"input[{at}]") for at, each in enumerate(given)]
    # Reasoning that comes back encrypted or as a summary holds nothing that a local model wrote.
    items = [item for item in items if item["type"] != "reasoning" or item.get("content")]
    if not items:
        raise invalid("`input` must be a string, or a list with at least one item", "input")
    return items, history.media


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


class _History:
    def __init__(self) -> None:
        self.media: list[str] = []
        self._allowance = allowance_for_arguments()

    def item(self, item: Json, param: str) -> Json:
        kind = item.get("type") or "message"
        if kind == "message":
            if item.get("role") not in _ROLES:
                raise invalid(f"`{param}.role` must be user, assistant, system or developer", f"{param}.role")
            return item | {"type": kind, "content": self._content(item, "content", param)}
        item = without(item, "role")  # llama-server would take the item for a message
        if kind == "function_call":
            required(item, "call_id", str, f"{param}.call_id")
            required(item, "name", str, f"{param}.name")
            arguments = optional(item, "arguments", str, f"{param}.arguments") or ""
            return item | {"arguments": whole_arguments(arguments, self._allowance)}
        if kind == "function_call_output":
            required(item, "call_id", str, f"{param}.call_id")
            return item | {"output": self._content(item, "output", param)}
        if kind == "reasoning":
            for part in objects(item, "content", f"{param}.content"):
                required(part, "text", str, f"{param}.content[].text")
            return item | {"summary": []}  # it is required, and never read
        message = f"`{param}.type` must be message, function_call, function_call_output or reasoning"
        raise invalid(message, f"{param}.type")

    def _content(self, item: Json, key: str, param: str) -> str | list[Json]:
        param = f"{param}.{key}"
        if isinstance(text := item.get(key), str):
            return text
        required(item, key, list, param)
        return [self._part(part, item.get("role"), param) for part in objects(item, key, param)]

    def _part(self, part: Json, role: str | None, param: str) -> Json:
        kind = required(part, "type", str, f"{param}[].type")
        if kind in _TEXTS:
            # llama-server takes this type of text in every item, and the others only in some.
            return part | {"type": "input_text", "text": required(part, _TEXTS[kind], str, f"{param}[].text")}
        if kind != "input_image" or role == "assistant":
            raise invalid(f"`{param}` may hold only text and input images; send a file's text", param)
        self.media.append(required(part, "image_url", str, f"{param}[].image_url"))
        return part
