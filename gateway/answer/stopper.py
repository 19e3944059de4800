"""Ends a chat's text at one of its `stop_sequences`, and says at which. llama-server's `stop` does not say.

Pure. The backend must send timings with each token, since it is stopped before it reports usage.
"""

from bisect import bisect_left
from collections.abc import Iterator

from gateway.core.edits import without
from gateway.core.types import Json


class Stopped(Exception):
    """The answer is complete, and the backend is to be hung up on."""


class Stopper:
    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sorted(sequences)
        self._longest = max(map(len, sequences))
        self._held = ""  # text that may be the start of one
        self._timings: Json = {}

    def take(self, event: Json) -> Iterator[Json]:
        """The events that go on for this one. Raises Stopped after the last."""
        self._timings = event.get("timings") or self._timings
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        text, self._held = self._held + (delta.get("content") or ""), ""
        if hits := [(at, each) for each in self._sequences if (at := text.find(each)) >= 0]:
            at, sequence = min(hits, key=lambda hit: hit[0] + len(hit[1]))
            yield from _with_text(event, delta, text[:at])
            yield from self._ending(event, sequence)
            raise Stopped
        if delta.get("content") and not choice.get("finish_reason"):
            at = self._start_of_one(text)
            self._held = text[at:]
            yield from _with_text(event, delta, text[:at])
        else:
            yield from _with_text(event, {}, text)
            yield event | {"choices": [choice | {"delta": without(delta, "content")}]} if text else event

    def _start_of_one(self, text: str) -> int:
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            nearest = self._sequences[bisect_left(self._sequences, text[at:]) % len(self._sequences)]
            if nearest.startswith(text[at:]):
                return at
        return len(text)

    def _ending(self, event: Json, sequence: str) -> Iterator[Json]:
        timings, head = self._timings, without(event, "timings")
        prompt, generated = (
            timings.get("cache_n", 0) + timings.get("prompt_n", 0),
            timings.get("predicted_n", 0),
        )
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        yield head | {
            "choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "stop_sequence": sequence}]
        }
        yield head | {"choices": [], "usage": usage} | ({"timings": timings} if timings else {})


def _with_text(event: Json, delta: Json, text: str) -> Iterator[Json]:
    if text or delta.get("reasoning_content"):
        choice = {"index": 0, "finish_reason": None, "delta": delta | {"content": text}}
        yield without(event, "usage") | {"choices": [choice]}
