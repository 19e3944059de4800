"""How fast a model has read and written of late."""

from collections import deque

from gateway.core.status import Speeds
from gateway.core.usage import Usage

REQUESTS = 16
LEAST_TOKENS = 16  # fewer say more about a request's overhead than about the model


class Speedometer:
    """A model's tokens per second over its last requests, as the backend timed them."""

    def __init__(self) -> None:
        self._read: deque[tuple[int, float]] = deque(maxlen=REQUESTS)
        self._written: deque[tuple[int, float]] = deque(maxlen=REQUESTS)

    def note(self, usage: Usage) -> None:
        if usage.prompt_seconds and usage.prompt - usage.cached >= LEAST_TOKENS:
            self._read.append((usage.prompt - usage.cached, usage.prompt_seconds))
        if usage.generation_seconds and usage.generated >= LEAST_TOKENS:
            self._written.append((usage.generated, usage.generation_seconds))

    @property
    def speeds(self) -> Speeds:
        return Speeds(_rate(self._read), _rate(self._written))


def _rate(samples: deque[tuple[int, float]]) -> float | None:
    if not samples:
        return None
    return round(sum(tokens for tokens, _ in samples) / sum(seconds for _, seconds in samples), 1)
