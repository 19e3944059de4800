"""How long a backend may be silent for the work in hand, from the speed that it has shown. Pure.

llama-server shows no progress within a batch or an image, and a slow one looks just like one that hangs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

SAMPLE_TOKENS = 32  # the fewest whose time says how fast it reads
MARGIN = 4
DEFAULT_BATCH = 2048
IMAGE_TOKENS = 1024
IMAGE_PRODUCTS = 4e12  # that an encoder takes for a large image
CORE_PRODUCTS = 25e9  # in a second
_PRODUCTS_PER_WIDTH_SQUARED = 450  # for a token. The count of weights would overstate a model of experts


class Work(NamedTuple):
    """What a request makes a backend do before it has anything to show."""

    tokens: int = 0
    images: int = 0
    copies: bool = False  # a slot's state, to or from a file

    def plus(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.images + other.images, self.copies or other.copies)


@dataclass(slots=True)
class Pace:
    """How fast a backend reads prompts. Until it has shown that, it gets no more than `timeouts.stall`."""

    seconds: float = 0  # for a token
    thread_seconds: float = 0  # of those, on the CPU in its busiest thread
    width: int = 1024  # of the model
    batch: float = DEFAULT_BATCH  # the most tokens between two signs of progress
    image_seconds: float = 0  # for an encoder that runs on the CPU beside a model that does not

    def learn(self, tokens: int, seconds: float) -> None:
        """From a prompt that it has read. It is quicker to believe that it has become slow."""
        if tokens >= SAMPLE_TOKENS:
            self.seconds = max(seconds / tokens, self.seconds / MARGIN)

    def assume_one_core(self) -> None:
        self.seconds = self.thread_seconds = self._products / CORE_PRODUCTS

    @property
    def _products(self) -> int:
        return _PRODUCTS_PER_WIDTH_SQUARED * self.width**2

    def allowed(self, work: Work, context: int, on_cpu: bool = False) -> float:
        """Seconds of silence: by the clock, or `on_cpu` in time that its busiest thread really ran."""
        each = min(self.seconds, self.thread_seconds) if on_cpu else self.seconds
        batch = max(min(work.tokens, self.batch), SAMPLE_TOKENS)
        depth = max(min(work.tokens, context) - batch / 2, 0)
        attention = 1 + depth / max(2 * self.width, DEFAULT_BATCH)  # a token costs more deep in a prompt
        image = IMAGE_TOKENS * attention + IMAGE_PRODUCTS / self._products
        return MARGIN * (batch * attention * each + work.images * max(image * each, self.image_seconds))


def pace_of(timings: object) -> tuple[int, float]:
    """The tokens that llama-server's `timings` say it read, and the seconds that this took."""
    said = timings if isinstance(timings, dict) else {}
    tokens, ms = said.get("prompt_n"), said.get("prompt_ms")
    if isinstance(tokens, int) and isinstance(ms, (float, int)) and 0 < ms < math.inf:
        return tokens, ms / 1000
    return 0, 0
