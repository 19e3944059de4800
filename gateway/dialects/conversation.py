"""What the APIs with a list of messages have in common."""

import contextlib
from collections.abc import Callable
from typing import Any

import orjson

from gateway.core.types import Json
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend, Prompt, count_tokens
from gateway.wire.outline import outline
from gateway.wire.structure import Allowance, punctuation

SYSTEM_ROLES = ("system", "developer")
ARGUMENT_KEYS = 1024  # in one object; llama-server parses them, in quadratic time
SINGLE_PARTS = 64  # messages at either end of a history are parts of their own; those between make one


def read_history(param: str, head: list[Any], history: list[Any]) -> tuple[Prompt, list[bytes]]:
    """The prompt and its parts. `head` is whatever else the template renders, such as the tools.

    The first part ends with the first user message, so that it is the same in every turn.
    """
    opening = orjson.dumps(head)
    first = next((at for at, item in enumerate(history) if item.get("role") == "user"), 0) + 1
    parts = [opening + _encode(history[:first])]
    later = history[first:]
    if len(later) > 2 * SINGLE_PARTS:
        parts += [_encode([item]) for item in later[:SINGLE_PARTS]]
        parts.append(_encode(later[SINGLE_PARTS:-SINGLE_PARTS]))
        later = later[-SINGLE_PARTS:]
    parts += [_encode([item]) for item in later]
    # Templates print tools with indentation.
    size = sum(map(len, parts)) + 2 * len(opening) + SPECIAL_TOKENS
    return Prompt(param, size), parts


def _encode(items: list[Any]) -> bytes:
    """The same bytes however a history is divided."""
    return b"," + memoryview(orjson.dumps(items))[1:-1]


async def count_chat(body: Json, ask: AskBackend) -> int:
    rendered = await ask("/apply-template", body | {"stream": False})
    return await count_tokens(rendered["prompt"], ask)


def without_oldest(history: list[Json], turns: int, starts_turn: Callable[[Json], bool]) -> list[Json] | None:
    """Drops whole turns, so a tool call never loses its result. System messages stay."""
    starts = [at for at, item in enumerate(history) if starts_turn(item)]
    if turns >= len(starts):
        return None
    older, newer = history[: starts[turns]], history[starts[turns] :]
    return [item for item in older if item.get("role") in SYSTEM_ROLES] + newer


def allowance_for_arguments() -> Allowance:
    """Arguments are text to the body's limits, but the gateway and the backend both parse them."""
    return Allowance("the arguments of a history's tool calls")


def whole_arguments(arguments: Any, allowance: Allowance | None = None) -> Any:
    """A call that max_tokens cut short stays in an agent's history, and would fail every later request."""
    if not isinstance(arguments, str):
        return arguments
    if allowance:
        for marks in punctuation(arguments.encode()):
            allowance.spend(marks)
    with contextlib.suppress(orjson.JSONDecodeError):
        parsed = orjson.loads(arguments)
        if len(arguments) < ARGUMENT_KEYS or outline(parsed).comparisons <= ARGUMENT_KEYS**2 // 2:
            return arguments
    return orjson.dumps({"unparsed_arguments": arguments} if arguments.strip() else {}).decode()
