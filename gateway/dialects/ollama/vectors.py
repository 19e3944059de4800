"""Ollama's embeddings: its inputs, cutting one to fit, and its vectors."""

from dataclasses import dataclass

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json

Vector = list[float]


@dataclass(frozen=True, slots=True)
class SpecialTokens:
    """The special tokens that a model puts around a text. Pooling reads them, so a cut must keep them."""

    before: list[int]
    after: list[int]

    @classmethod
    def around(cls, bare: list[int], framed: list[int]) -> "SpecialTokens":
        """From one text, tokenized without and with special tokens."""
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        return cls(framed[:start], framed[start + len(bare) :])

    def fit(self, bare: list[int], most: int) -> list[int]:
        room = max(most - len(self.before) - len(self.after), 1)
        return [*self.before, *bare[:room], *self.after]


def inputs(request: Json) -> list[str]:
    given = request.get("input")
    if given is None or isinstance(given, str):
        return [given] if given else []
    if not isinstance(given, list) or not all(type(each) is str for each in given):
        raise invalid("`input` must be a string or a list of strings", "input")
    return given


def read(response: bytes) -> list[Vector]:
    rows = sorted(orjson.loads(response)["data"], key=lambda row: row.get("index", 0))  # some leave out a 0
    return [row["embedding"] for row in rows]
