"""Which model a name stands for. In an alias or a grant, `*` stands for any text."""

from collections.abc import Iterable, Mapping

from gateway.core.model import name_key

LONGEST_NAME = 200


class Names:
    """Resolves model names: a name wins over an alias, an alias over a pattern, a fuller pattern first."""

    def __init__(self, aliases: Mapping[str, Iterable[str]] | None = None) -> None:
        models = aliases or {}
        self._models = {name_key(alias): model for model in models for alias in models[model]}
        # The order of the models plays no part, since each front hears of them in another.
        self._patterns = sorted(
            (key for key in self._models if "*" in key),
            key=lambda key: (key.count("*") - len(key), -key.index("*"), key),
        )
        self._models |= {name_key(model): model for model in models}
        self._granted: dict[frozenset[str], frozenset[str]] = {}

    def exact(self, name: str) -> str | None:
        return self._models.get(name_key(name))

    def find(self, name: str) -> str | None:
        key = name_key(name)
        if key in self._models or len(key) > LONGEST_NAME:
            return self._models.get(key)
        return next((self._models[pattern] for pattern in self._patterns if _matches(pattern, key)), None)

    def meant_by(self, label: str) -> set[str]:
        """The models that one item of a grant covers: for a pattern, each with a name or alias to fit."""
        if "*" not in label:
            return {model} if (model := self.find(label)) else set()
        return {model for key, model in self._models.items() if _matches(name_key(label), key)}

    def granted(self, labels: frozenset[str]) -> frozenset[str]:
        if labels not in self._granted:
            self._granted[labels] = frozenset(model for label in labels for model in self.meant_by(label))
        return self._granted[labels]


def _matches(pattern: str, key: str) -> bool:
    """Takes each piece at its first place, once and for all. A regular expression would backtrack."""
    if ":" in pattern and ":" not in key:
        key += ":latest"
    first, *middle, last = pattern.split("*")
    at, end = len(first), len(key) - len(last)
    if at > end or not key.startswith(first) or not key.endswith(last):
        return False
    for piece in middle:
        if (found := key.find(piece, at, end)) < 0:
            return False
        at = found + len(piece)
    return True
