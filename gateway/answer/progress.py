"""Reads the `prompt_progress` events of a stream, in which a backend says how large each prompt is. Pure.

They come before the first token, so a prompt is counted even if its answer never ends.
"""

from collections.abc import Callable

from gateway.backend.http import TransportError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.request.leasing.channel import Reader
from gateway.wire import sse

PROGRESS = b'"prompt_progress":'  # in a string, its quotes would be escaped
MAX_EVENT = 2**20


class PromptProgress:
    """Counts a prompt's tokens from a stream, and hands it on: with those events only if `keeps` is set."""

    def __init__(
        self, reader: Reader, tell: Callable[[Usage], None] | None, prompts: int, slots: int, keeps: bool
    ) -> None:
        self._next, self._tell, self._keeps = reader, tell, keeps
        self._prompts, self._choices = prompts, slots // prompts
        self._framer: sse.Framer | None = sse.Framer()  # until no more of them can come
        self._seen, self._total, self.prompt_read = set[int](), Usage(), False

    @property
    def heard(self) -> float:
        return self._next.heard

    @property
    def closing(self) -> list[Json]:
        return self._next.closing

    def feed(self, data: bytes) -> None:
        if framer := self._framer:
            data = framer.feed(data)
            if PROGRESS in data:
                data = b"".join(each for each in sse.split(data) if not self._read(each) or self._keeps)
            begun = self._prompts == self._choices == 1 and b"data: {" in data and PROGRESS not in data
            if begun or len(framer.pending) > MAX_EVENT:
                self._framer, data = None, data + framer.pending
        if data:
            self._next.feed(data)

    def _read(self, raw: bytes) -> bool:
        """Whether it is one of them."""
        if PROGRESS not in raw:
            return False
        try:
            event = sse.decode(raw) or {}
            index = (event.get("choices") or [event])[0].get("index", 0) // self._choices
            prompt, cached, done = (event["prompt_progress"][key] for key in ("total", "cache", "processed"))
        except (ValueError, KeyError):
            raise TransportError("the backend sent a broken event") from None
        self.prompt_read = self._prompts == self._choices == 1 and done == prompt
        if self._tell and index not in self._seen:
            self._seen.add(index)
            self._total = Usage(self._total.prompt + prompt, self._total.cached + cached)
            self._tell(self._total)
        return True
