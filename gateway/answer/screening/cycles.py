"""Notices an answer that has repeated itself exactly for thousands of tokens."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

from gateway.wire import sse

# The last tokens that must be one cycle, at least four times over. The longer window finds longer cycles.
WINDOWS = (2048, 8192)
STEP = 512  # tokens between two looks
_TEXT = re.compile(rb'content": ?"((?:[^"\\]++|\\.)++)')
_THOUGHT = re.compile(b"reasoning_" + _TEXT.pattern)
_ARGUMENTS = re.compile(rb'"arguments": ?"((?:[^"\\]++|\\.)++)')
_TABULAR = re.compile(r"[|\t]|\w[,;]\w|\A[\W\d]*\d[\W\d]*\Z")  # it has columns, or only numbers


class Looping(Exception):
    """The answer is in an endless loop, and the backend is to be hung up on."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # how many of the last ones only repeat


class CycleWatch:
    """Takes a chat's events in blocks, and searches them without parsing. `feed` raises Looping."""

    def __init__(self, given: Callable[[], Iterable[str]], spares_text: bool = False) -> None:
        """`given` are the texts that the model may have been asked to copy."""
        self._given, self._rest, self._words = given, b"", _THOUGHT if spares_text else _TEXT
        self._blocks: deque[tuple[int, bytes]] = deque()  # tokens and their text, the newest first
        self._count, self._due = 0, WINDOWS[0]

    def feed(self, data: bytes) -> None:
        events, _, self._rest = (self._rest + data).rpartition(sse.END)
        tokens = self._words.findall(events) + (_ARGUMENTS.findall(events) if b"_calls" in events else [])
        self._blocks.appendleft((len(tokens), b"".join(tokens)))
        self._count += len(tokens)
        if self._count >= self._due:
            self._due = self._count + STEP
            self._look()

    def _look(self) -> None:
        windows, count = list(WINDOWS), 0
        for at, (tokens, _) in enumerate(self._blocks, 1):
            if (count := count + tokens) >= windows[0]:
                self._judge(b"".join([text for _, text in islice(self._blocks, at)][::-1]), count)
                del windows[0]
            if not windows:
                self._blocks = deque(islice(self._blocks, at))
                return

    def _judge(self, escaped: bytes, tokens: int) -> None:
        if not period(escaped):
            return
        text = json.loads(f'"{escaped.decode(errors="ignore")}"')
        cycle = text[: period(text)]
        if tokens < WINDOWS[-1] and _TABULAR.search(cycle) and len(cycle) < 256:
            return  # a table may have many rows alike
        half = _letters(text[: len(text) // 2])
        if not any(half in _letters(each) for each in self._given()):
            raise Looping(tokens - tokens * len(cycle) // len(text))


def period(text: str | bytes) -> int:
    """The length of the shortest cycle that the text repeats four times or more, or 0."""
    length = text.find(text[: len(text) * 3 // 4], 1)  # type: ignore[arg-type]
    return length if length > 0 and text[length:] == text[:-length] else 0


def _letters(text: str) -> str:
    """What a copy shares with a file that was shown with line numbers, or is written inside JSON."""
    return re.sub(r"\\.|[\W\d]+", "", text) or text
