"""The latest refusals and crashes, for the console."""

import time
from collections import deque
from typing import Literal

from gateway.core.types import Json

Topic = Literal["refusal", "crash", "load_failure", "config", "state"]


class Journal:
    def __init__(self, size: int = 50) -> None:
        self.config_error: str | None = None  # while the config on disk is ignored as faulty
        self.state_error: str | None = None  # while usage cannot be written
        # Apart, so that a flood of refusals pushes out no crash, and a flood of wrong keys no refusal.
        self._keyless: deque[Json] = deque(maxlen=size // 5)
        self._refusals: deque[Json] = deque(maxlen=size)
        self._others: deque[Json] = deque(maxlen=size)

    def note(
        self, topic: Topic, model: str, reason: str, message: str, key: str | None = None, identity: str = ""
    ) -> None:
        """`key` is the name of the key that it is about, and `identity` decides who may see it."""
        entry = {"time": time.time(), "topic": topic, "model": model, "reason": reason, "key": key}
        ring = self._others if topic != "refusal" else self._refusals if key else self._keyless
        ring.append(entry | {"message": message[:400], "identity": identity})

    def recent(self) -> list[Json]:
        return sorted([*self._keyless, *self._refusals, *self._others], key=lambda entry: -entry["time"])
