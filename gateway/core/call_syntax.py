"""How a chat template spells a tool call, as learned from one call that it has rendered."""

import os
import re
from typing import NamedTuple

# The sample call. Its keys are in sorted order, since some templates sort them.
NAME, ARGUMENTS = "tool9x", {"ka9x": "va9x", "kb9x": 7319, "kc9x": "vc9x"}
TAG = r"<[^<>\s\"]{1,40}>|\[/?[A-Z_]{1,24}\]"
_PIECE = re.compile(rf"{TAG}|<[^<>\s]{{1,40}}>|<[^<>]*|\s+|[^\W\d]+|.", re.S)
_WORDS = re.compile("|".join([NAME, *ARGUMENTS, *map(str, ARGUMENTS.values())]))
_JSON = re.compile(r'(.*)\{\s*"', re.S)


class Parameters(NamedTuple):
    """The markup around each argument, where the arguments are not one JSON object."""

    before_key: str
    string: tuple[str, str]  # between the key and a string, and after that
    other: tuple[str, str]  # likewise for any other value

    @property
    def are_untyped(self) -> bool:
        """Whether `null` and "null" are spelt alike."""
        return self.string == self.other


class CallSyntax(NamedTuple):
    """The markup of a call, in order. Without `before_name`, it is a JSON object that has the tool's name."""

    before_name: str | None = None
    after_name: str = ""
    parameters: Parameters | None = None  # else a JSON object follows
    end: str = ""
    opening: tuple[str, ...] = ()  # the tags before all that, which a model may leave out
    closing: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        """Whether nothing but a brace begins a call."""
        return self.before_name is None and not self.opening


def learn(prompt: str, with_call: str) -> CallSyntax | None:
    """From the end of a prompt that awaits an answer, and of one where the sample call is that answer."""
    turn = with_call[len(_common(prompt, with_call)) :]
    words, gaps = _WORDS.findall(turn), _WORDS.split(turn)
    if NAME not in words or len(words) < 7:
        return None
    *wrappers, before_name = re.split(f"({TAG})", gaps[0])
    opening = tuple(filter(None, map(str.strip, wrappers)))
    closing = tuple(re.findall(TAG, gaps[7])[:3])
    if words[0] != NAME or re.search(r'\{.*":\s*"$', before_name, re.S):
        return CallSyntax(opening=opening, closing=closing)
    if (found := _JSON.fullmatch(gaps[1])) and re.fullmatch(r'":\s*"', gaps[2]):
        end = re.split(TAG, gaps[7].partition("}")[2])[0]
        return CallSyntax(before_name, found[1], None, end, opening, closing)
    after_string = _common(gaps[3], gaps[7])
    before_key = gaps[3].removeprefix(after_string)
    other = gaps[4], gaps[5].removesuffix(before_key)
    end = _PIECE.match(gaps[7].removeprefix(after_string).lstrip())
    if not (after_string.strip() and before_key.strip() and end):
        return None
    parameters = Parameters(before_key, (gaps[2], after_string), other)
    return CallSyntax(before_name, gaps[1].removesuffix(before_key), parameters, end[0], opening, closing)


def _common(one: str, other: str) -> str:
    """What both begin with, never ending inside a tag."""
    return "".join(os.path.commonprefix([_PIECE.findall(one), _PIECE.findall(other)]))  # noqa: RUF071
