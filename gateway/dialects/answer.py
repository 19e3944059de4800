"""What a model has said, whichever API carried it. Verification, resume and translation use this view."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import orjson

from gateway.core.types import Json


class Channel(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()  # the name of a tool, which begins a call
    ARGUMENTS = auto()  # of the latest call


class Piece(NamedTuple):
    """A delta of an answer: more text, reasoning or tool call for one choice."""

    channel: Channel
    text: str
    choice: int = 0


@dataclass(slots=True)
class ToolCall:
    """A tool call in an answer, as far as it has come."""

    name: str
    fragments: list[str] = field(default_factory=list)
    id: str = ""
    extra: Json = field(default_factory=dict)  # Gemini's signature, which the client must send back

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)

    @property
    def parsed(self) -> Json:
        try:
            return dict(orjson.loads(self.arguments))
        except (ValueError, TypeError):
            return {}  # it was cut, and the answer says so


class ToolCalls(dict[int, ToolCall]):
    """The calls of a chat's answer by their index, gathered from its deltas."""

    def add(self, delta: Json, at: int = 0) -> int:
        """Returns the call's index. In a whole message calls have none, and `at` is their position."""
        index, function = delta.get("index", at), delta.get("function") or {}
        call = self.get(index) or self.setdefault(index, ToolCall(""))
        call.name, call.id = call.name or function.get("name") or "", call.id or delta.get("id") or ""
        call.fragments.append(function.get("arguments") or "")
        if "extra_content" in delta:
            call.extra["extra_content"] = delta["extra_content"]
        return int(index)


@dataclass(slots=True)
class Choice:
    """One of an answer's `n` choices, gathered from its pieces."""

    fragments: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)  # fragments of its reasoning

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    @property
    def is_plain(self) -> bool:
        return not self.calls and not self.thoughts


@dataclass(frozen=True, slots=True)
class Carried:
    """What an earlier backend generated and this one got as prefill. The usage counts it as generated."""

    text: str = ""
    generated: int = 0  # tokens to add to the answer
    prefilled: int = 0  # tokens to take from the prompt


def gather(pieces: Iterable[Piece]) -> defaultdict[int, Choice]:
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    for channel, text, index in pieces:
        choice = choices[index]
        if channel is Channel.TEXT:
            choice.fragments.append(text)
        elif channel is Channel.REASONING:
            choice.thoughts.append(text)
        elif channel is Channel.CALL:
            choice.calls.append(ToolCall(text))
        elif choice.calls:
            choice.calls[-1].fragments.append(text)
    return choices
