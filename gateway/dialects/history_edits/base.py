"""What a history edit is, and the helpers that the edits share."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.core.types import Json
from gateway.dialects.conversation import PARAGRAPH, SYSTEM_ROLES, media_of, text_of
from gateway.dialects.translation import text_part

History = list[Json]
GO_ON = {"role": "user", "content": "(Go on.)"}


class Probe(NamedTuple):
    """Test histories that show whether a template needs an edit: it does if it loses text without it."""

    order: int  # an edit may need those of earlier probes, as when a system message becomes a user's turn
    histories: str  # separated by spaces; a letter for each message; backend/template_probe.py has the key
    in_place: bool = False  # whether a text that is rendered elsewhere counts as lost


class HistoryEdit(NamedTuple):
    name: str  # in the header X-Gateway-Adapted
    apply: Callable[[History], History]
    probes: tuple[Probe, ...]  # none if the request decides, in request/edits.py, and not the template


def history_edit(*probes: Probe) -> Callable[[Callable[[History], History]], HistoryEdit]:
    return lambda apply: HistoryEdit(apply.__name__.replace("_", "-"), apply, probes)


def leading_system(history: History) -> int:
    return next((at for at, each in enumerate(history) if each["role"] not in SYSTEM_ROLES), len(history))


def joined(messages: History) -> Json:
    """One message, in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    whole = messages[0] | {"content": PARAGRAPH.join(filter(None, map(text_of, messages)))}
    if any(map(media_of, messages)):
        whole["content"] = [part for each in messages for part in _parts(each)]
    if calls := [call for each in messages for call in each.get("tool_calls") or ()]:
        whole["tool_calls"] = calls
    if thoughts := [str(each["reasoning_content"]) for each in messages if each.get("reasoning_content")]:
        whole["reasoning_content"] = PARAGRAPH.join(thoughts)
    return whole


def _parts(message: Json) -> list[Json]:
    return message["content"] if media_of(message) else [text_part(text_of(message))]


def wrapped(message: Json, before: str, after: str) -> Json:
    """As the user's words, marked with whose they are."""
    if media_of(message):
        return {"role": "user", "content": [text_part(before), *message["content"], text_part(after)]}
    return {"role": "user", "content": before + text_of(message) + after}
