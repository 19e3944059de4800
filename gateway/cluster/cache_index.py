"""Which nodes hold a conversation's saved state, by their reports."""

import re
from collections.abc import Iterator, Mapping

_WORD = re.compile(r"\b([0-9a-f]{1,16}):([0-9]{1,9})\b")


class CacheIndex:
    def __init__(self) -> None:
        self._reports: dict[int, str] = {}  # by the node's row
        self._tokens: dict[int, dict[int, int]] = {}  # by conversation, then by row

    def record(self, row: int, saved: str) -> None:
        if saved == (before := self._reports.get(row, "")):
            return
        self._reports[row] = saved
        for conversation in dict(_read(before)):
            del self._tokens[conversation][row]
            if not self._tokens[conversation]:
                del self._tokens[conversation]
        for conversation, tokens in _read(saved):
            self._tokens.setdefault(conversation, {})[row] = tokens

    def of(self, conversation: int) -> Mapping[int, int]:
        """How many tokens each row holds."""
        return self._tokens.get(conversation, {})


def _read(words: str) -> Iterator[tuple[int, int]]:
    return ((int(conversation, 16), int(tokens)) for conversation, tokens in _WORD.findall(words))
