"""A chat's list of messages: its parts, its turns, its prefill and its media."""

import contextlib
from itertools import takewhile
from typing import Any

import orjson

from gateway.core.types import Json
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend, Prompt, count_tokens
from gateway.dialects.fields import check_most
from gateway.wire.outline import outline
from gateway.wire.structure import StructureLimit, punctuation

SYSTEM_ROLES = ("system", "developer")
PARAGRAPH = "\n\n"  # between the texts of messages that are joined
ARGUMENT_KEYS = 1024  # in one object; llama-server parses them, in quadratic time
# llama-server renders a history in quadratic time: 1,000 messages in 0.2 s, and 10,000 in 15 s.
MANY_MESSAGES, MAX_MESSAGES = 256, 10_000
SINGLE_PARTS = 64  # messages at either end of a history are parts of their own; those between make one


def read_history(head: list[Any], history: list[Any]) -> tuple[Prompt, list[bytes]]:
    """The prompt and its parts. `head` is whatever else the template renders, such as the tools.

    The first part ends with the first user message, so that it is the same in every turn.
    """
    opening = orjson.dumps(head)
    first = next((at for at, item in enumerate(history) if item.get("role") == "user"), 0) + 1
    parts = [_encode(history[:first], opening)]
    later = history[first:]
    if len(later) > 2 * SINGLE_PARTS:
        parts += [_encode([item]) for item in later[:SINGLE_PARTS]]
        parts.append(_encode(later[SINGLE_PARTS:-SINGLE_PARTS]))
        later = later[-SINGLE_PARTS:]
    parts += [_encode([item]) for item in later]
    # Templates print tools with indentation.
    size = sum(map(len, parts)) + 2 * len(opening) + SPECIAL_TOKENS
    return Prompt("messages", size), parts


def _encode(items: list[Any], before: bytes = b"") -> bytes:
    """The same bytes however a history is divided."""
    return before + b"," + memoryview(orjson.dumps(items))[1:-1]


async def count_chat(body: Json, ask: AskBackend) -> int:
    rendered = await ask("/apply-template", body | {"stream": False})
    return await count_tokens(rendered["prompt"], ask)


def check_count(history: list[Json]) -> None:
    check_most(len(history), MAX_MESSAGES, "messages", "messages")


def count_turns(history: list[Json]) -> int:
    return sum(item["role"] == "user" for item in history)


def tail_sizes(history: list[Json]) -> list[int]:
    """The bytes of no turn, of the last, of the last two and so on, while they stay within MAX_MESSAGES."""
    room = MAX_MESSAGES - sum(item["role"] in SYSTEM_ROLES for item in history)
    sizes, total = [0], 0
    for item in reversed(without_media(history[max(len(history) - room, 0) :])):
        total += len(orjson.dumps(item))
        if item["role"] == "user":
            sizes.append(total)
    return sizes


def without_oldest(history: list[Json], turns: int) -> list[Json] | None:
    """Drops whole turns, so a tool call never loses its result. System messages stay."""
    starts = [at for at, item in enumerate(history) if item["role"] == "user"]
    if turns >= len(starts):
        return None
    older, newer = history[: starts[turns]], history[starts[turns] :]
    return [item for item in older if item.get("role") in SYSTEM_ROLES] + newer


def text_of(message: Json) -> str:
    if isinstance(content := message.get("content") or "", str):
        return content
    return "".join(part["text"] for part in content if _is_text(part))


def prefill(messages: list[Json]) -> str:
    """The assistant's words at the end, which the model is to continue."""
    if messages[-1]["role"] != "assistant":
        return ""
    last = list(takewhile(lambda message: message["role"] == "assistant", reversed(messages)))
    if any(each.get("tool_calls") for each in last):
        return ""  # that turn is over
    return PARAGRAPH.join(filter(None, map(text_of, reversed(last))))


def media_of(message: Json) -> list[Json]:
    content = message.get("content")
    return [part for part in content if not _is_text(part)] if isinstance(content, list) else []


def without_media(messages: list[Json]) -> list[Json]:
    return [each | {"content": text_of(each)} if media_of(each) else each for each in messages]


def _is_text(part: Json) -> bool:
    return part.get("type") == "text"


def whole_arguments(arguments: Any, limit: StructureLimit | None = None) -> Any:
    """A call that max_tokens cut short stays in an agent's history, and would fail every later request."""
    if not isinstance(arguments, str):
        return arguments
    if limit:
        for marks in punctuation(arguments.encode()):
            limit.spend(marks)
    with contextlib.suppress(orjson.JSONDecodeError):
        parsed = orjson.loads(arguments)
        quick = len(arguments) < ARGUMENT_KEYS or outline(parsed).comparisons <= ARGUMENT_KEYS**2 // 2
        if quick and isinstance(parsed, dict | None):  # templates go through an object's items
            return arguments
    return orjson.dumps({"unparsed_arguments": arguments} if arguments.strip() else {}).decode()
