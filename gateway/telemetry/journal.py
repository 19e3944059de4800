"""The latest refusals and crashes, for the status page."""

import time
from collections import deque
from typing import Literal

from gateway.core.types import Json

Topic = Literal["refusal", "crash", "load_failure", "config"]


class Journal:
    def __init__(self, size: int = 50) -> None:
        # Apart, so that a flood of refusals does not push the crashes out.
        self._refusals: deque[Json] = deque(maxlen=size)
        self._others: deque[Json] = deque(maxlen=size)

    def note(self, topic: Topic, model: str, reason: str, message: str, key: str | None = None) -> None:
        entry = {"time": time.time(), "topic": topic, "model": model, "reason": reason, "key": key}
        (self._refusals if topic == "refusal" else self._others).append(entry | {"message": message[:400]})

    def recent(self) -> list[Json]:
        return sorted([*self._refusals, *self._others], key=lambda entry: -entry["time"])
