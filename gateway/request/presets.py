"""Applies a model's `defaults` and `overrides` to a request, before it is read. Pure."""

from itertools import dropwhile, takewhile

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects import thinking
from gateway.dialects.base import Generative, limit_left
from gateway.dialects.conversation import SYSTEM_ROLES
from gateway.dialects.fields import objects, optional

_LIMITS = Generative.limit_keys
_ARGUMENTS = "chat_template_kwargs"
_TURNS = ("system", "messages")
_CHAT_ONLY = (*_TURNS, "reasoning_effort", _ARGUMENTS)


def with_defaults(body: Json, defaults: Json, is_chat: bool) -> Json:
    """Where the request is silent, under any name."""
    said = [key for key in defaults if key not in (_ARGUMENTS, "messages") and body.get(key) is not None]
    said += _LIMITS if any(body.get(key) is not None for key in _LIMITS) else ()
    arguments = optional(body, _ARGUMENTS, dict) or {}
    said += ["reasoning_effort"] if thinking.SWITCH in arguments else []
    said += ["system"] if is_chat and any(map(_is_system, objects(body, "messages"))) else []
    if _ARGUMENTS in defaults:
        kept = without(defaults[_ARGUMENTS], *(thinking.ARGUMENTS if body.get("reasoning_effort") else ()))
        defaults = defaults | {_ARGUMENTS: kept | arguments}
    return _with(body, without(defaults, *said), is_chat)


def with_overrides(body: Json, overrides: Json, is_chat: bool) -> Json:
    arguments = optional(body, _ARGUMENTS, dict) or {}
    if not overrides.keys().isdisjoint(_LIMITS):
        body = without(body, *_LIMITS)
    if "reasoning_effort" in overrides:
        body, arguments = without(body, "thinking_budget_tokens"), without(arguments, *thinking.ARGUMENTS)
    if _ARGUMENTS in body or _ARGUMENTS in overrides:
        overrides = overrides | {_ARGUMENTS: arguments | overrides.get(_ARGUMENTS, {})}
    return _with(body, overrides, is_chat)


def _with(body: Json, values: Json, is_chat: bool) -> Json:
    body = body | without(values, *(_TURNS if is_chat else _CHAT_ONLY))
    body |= {key: limit_left(body, values[key]) for key in _LIMITS if values.get(key, 0) > 0}
    if is_chat and "system" in values and (given := objects(body, "messages")):
        body["messages"] = [{"role": "system", "content": values["system"]}, *dropwhile(_is_system, given)]
    if is_chat and "messages" in values and (given := objects(body, "messages")):
        body["messages"] = [*takewhile(_is_system, given), *values["messages"], *dropwhile(_is_system, given)]
    return body


def _is_system(message: Json) -> bool:
    return message.get("role") in SYSTEM_ROLES
