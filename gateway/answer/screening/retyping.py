"""Gives back its type to a `null`, a list or an object that the backend has made a string.

Some syntaxes spell both alike, and older builds then take the string wherever the schema allows one.
"""

import json
import re
from contextlib import suppress
from typing import Any

from gateway.answer.screening.arguments import allows, branches_of, encoded, typed
from gateway.core.types import Json

_KEY = re.compile(r'"([^"\\]{1,128})":')  # the backend sends a key in one piece, with no space after it
_STARTS = {"null": '"null"', "array": '"[', "object": '"{'}  # of a string that may spell each
_JSON = json.JSONDecoder()
LONGEST_VALUE = 64 * 1024  # characters that may wait


class Retyper:
    """Takes the pieces of one call's arguments, and passes them on. Only a value in doubt waits."""

    def __init__(self, tool: Any) -> None:
        self._tool, self._passed = tool, list[str]()
        self._allowed = list[Json]()  # for the value that comes next, while it is in doubt
        self.held, self.changed = "", False

    def feed(self, text: str) -> str:
        passed = len(self._passed)
        self.held += text
        while self._step():
            pass
        return "".join(self._passed[passed:])

    def _step(self) -> bool:
        """Passes on a part of what is held, and says whether there may be more."""
        text = self.held
        if not self._allowed:
            key = _KEY.search(text)
            self._pass(text[: key.end()] if key else text)
            branches = branches_of(self._tool, key[1]) if key else []
            if allows(branches, "string") and allows(branches, *_STARTS):
                self._allowed = branches
            return bool(key)
        starts = (start for kind, start in _STARTS.items() if allows(self._allowed, kind))
        if any(each.startswith(text[: len(each)]) for each in starts) and len(text) <= LONGEST_VALUE:
            try:
                string, end = _JSON.raw_decode(text)
            except ValueError:
                return False
            with suppress(ValueError, RecursionError):
                if (value := typed(string, self._allowed)) is not string:
                    json.loads("".join(self._passed) + "0}")  # or the key is one of a nested object
                    self.held, self.changed = encoded(value) + text[end:], True
        self._allowed = []
        return True

    def _pass(self, text: str) -> None:
        self._passed.append(text)
        self.held = self.held[len(text) :]
