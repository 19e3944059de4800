"""The system prompt and the messages of an Anthropic request, as chat messages."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import translation
from gateway.dialects.fields import objects, one_of, optional, placed, required, wrong
from gateway.dialects.translation import UNREAD_FILE, as_parts, image_part, text_part, tool_call

# Claude Code opens its system prompt with a line that is new in each conversation and means nothing to a
# model. Left in, it would keep conversations from sharing a cached prompt.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\s]*;?)*\s*")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_STATUS_NOTES = {"failed": "[The tool failed.]", "running": "[The tool is still running.]"}


def messages(request: Json, left_out: set[str]) -> list[Json]:
    """Adds to `left_out` the types of the blocks that the model does not get."""
    if not (given := objects(request, "messages")):
        raise wrong("messages", "must hold at least one message")
    last_user = max((at for at, each in enumerate(given) if each.get("role") == "user"), default=0)
    found: list[Json] = []
    for at, message in enumerate(given):
        param = f"messages[{at}]"
        for where, block in _blocks(message, param):
            if block.get("type") == "compaction" and optional(block, "content", str, where):
                found = [translation.summary_message(block["content"])]  # it stands for all that came before
            elif block.get("type") == "compaction" and block.get("encrypted_content"):
                left_out.add("compaction")
        if message.get("clear_at") != "next_user_message" or at > last_user:
            found += _message(message, param, left_out)
    return [{"role": "system", "content": system}, *found] if (system := _system(request)) else found


def tool_changes(request: Json) -> Iterator[tuple[str, Json]]:
    """The blocks that add and remove tools, in order, each with its `param`."""
    for param, message in placed(request, "messages"):
        for where, block in _blocks(message, param):
            for each in (block, *objects(block, "tool_changes", where)):
                if each.get("type") in _TOOL_CHANGES:
                    yield where, each


def _blocks(message: Json, param: str) -> list[tuple[str, Json]]:
    return [] if isinstance(message.get("content"), str) else placed(message, "content", param)


def _system(request: Json) -> str:
    if isinstance(system := request.get("system", ""), str):
        texts = [system]
    else:
        texts = [required(block, "text", str, "system[]") for block in objects(request, "system")]
    return "\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def _message(message: Json, param: str, left_out: set[str]) -> list[Json]:
    """Results of tools come in a user's message. In a chat they are messages of their own, and come first."""
    role = required(message, "role", str, param)
    if isinstance(message.get("content"), str):
        return [{"role": role, "content": message["content"]}]
    if role != "system":  # which may have only an `output_config`
        required(message, "content", list, param)
    results, parts, calls, thoughts = [], [], [], []
    for where, block in (blocks := _blocks(message, param)):
        if (kind := block.get("type")) == "tool_result":
            results.append(_result(block, where, left_out))
        elif kind == "tool_use":
            call_id, name = (optional(block, key, str, where) or "" for key in ("id", "name"))
            calls.append(tool_call(call_id, name, block.get("input")))
        elif kind == "thinking":
            thoughts.append(optional(block, "thinking", str, where) or "")
        elif kind != "compaction" and kind not in _TOOL_CHANGES:
            parts += _parts(block, where, left_out, from_tool=bool(results))
    said: Json = {"role": role, "content": list(dropwhile(text_part("").__eq__, parts))}
    said |= {"tool_calls": calls} if calls else {}
    said |= {"reasoning_content": "".join(thoughts)} if any(thoughts) else {}
    is_turn = not results and role != "system" and all(each.get("type") != "compaction" for _, each in blocks)
    return [*results, said] if said["content"] or calls or any(thoughts) or is_turn else results


def _result(block: Json, param: str, left_out: set[str]) -> Json:
    content = _content(block, param, left_out, from_tool=True)
    status = "failed" if block.get("is_error") is True else block.get("status")
    if note := _STATUS_NOTES.get(str(status)):
        content = [text_part(note), *as_parts(content)]  # a chat has no field for it
    call_id = optional(block, "tool_use_id", str, param) or ""
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _content(block: Json, param: str, left_out: set[str], from_tool: bool) -> str | list[Json]:
    if isinstance(text := block.get("content"), str):
        return text
    inner = objects(block, "content", param)
    return [part for each in inner for part in _parts(each, f"{param}.content[]", left_out, from_tool)]


def _parts(block: Json, param: str, left_out: set[str], from_tool: bool) -> list[Json]:
    """Nothing for a block that only Anthropic's own models can read, such as redacted thinking."""
    kind = required(block, "type", str, param)
    if (cited := block.get("citations")) and cited != {"enabled": False}:
        left_out.add("citations")
    if kind == "text":
        return [text_part(required(block, "text", str, param))]
    if kind == "tool_reference":
        return [text_part(translation.now_callable(required(block, "tool_name", str, param)))]
    about = [text_part(block[key]) for key in ("title", "source", "context") if type(block.get(key)) is str]
    if kind == "search_result":
        return about + as_parts(_content(block, param, left_out, from_tool=False))
    if kind not in ("image", "document"):
        left_out.add(kind)
        return []
    source, where = optional(block, "source", dict, param) or {}, f"{param}.source"
    if kind == "image":
        if one_of(source, "type", ("base64", "url"), where) == "url":
            return [image_part(required(source, "url", str, where))]
        media_type = source.get("media_type") or "image/jpeg"
        return [image_part(f"data:{media_type};base64,{required(source, 'data', str, where)}")]
    if source.get("type") == "text":
        return [*about, text_part(required(source, "data", str, where))]
    if isinstance(source.get("content"), str) or source.get("type") == "content":
        return about + as_parts(_content(source, where, left_out, from_tool))
    if not from_tool:
        raise invalid("llama.cpp reads only documents of plain text; send this one's text", param)
    left_out.add(kind)
    return [text_part(UNREAD_FILE)]
