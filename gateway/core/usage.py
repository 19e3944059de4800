"""What a request took from a model."""

from typing import NamedTuple


class Usage(NamedTuple):
    prompt: int = 0  # cached tokens included
    cached: int = 0
    generated: int = 0
    prompt_seconds: float = 0
    generation_seconds: float = 0  # as the backend measured both
