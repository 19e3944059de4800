"""A line of `api_keys_file`: a secret, then keys of its entry, as in `name=ann expires=2030-01-31`."""

import re
from pathlib import Path

from gateway.config.keys import ApiKey, KeyLimits
from gateway.core.types import Json

UNGUESSABLE = 16  # characters of a secret
_LIMITS = tuple(KeyLimits.model_fields)
_FIELDS = (*(name for name in ApiKey.model_fields if not name.startswith(("key", "limits"))), *_LIMITS)


def without_comments(text: str) -> str:
    return re.sub(r"(?<!\S)#.*", "", text)


def is_unended(text: str) -> bool:
    """Whether its last line says something, and has neither a line break nor a comment to show its end."""
    last = text.rpartition("\n")[2]
    return bool(last.strip()) and without_comments(last) == last


def is_mounted(path: Path) -> bool:
    """Whether it is of a Kubernetes Secret or ConfigMap, whose files only ever appear whole."""
    return any(re.match(r"\.\.\d", folder.name) for folder in path.resolve().parents)


def entry_of(line: str) -> Json | None:
    """None for a blank line or a comment. Raises ValueError, which never quotes the line."""
    if not (words := without_comments(line).split()):
        return None
    given: Json = {}
    for word in words[1:]:
        name, _, value = word.partition("=")
        if (name := name.lower()) not in _FIELDS or not value:
            fields = ", ".join(f"{each}=" for each in _FIELDS)
            raise ValueError(f"a key is one word, and after it may come only {fields} with no spaces in them")
        if f"{name}={value}" != "models=[]" and re.search(r"""^["'\[“‘]|[,;]$""", value):
            raise ValueError(f"write `{name}` with no quotes or brackets, and nothing but a space after it")
        if name in given:
            raise ValueError(f"`{name}` is given twice")
        given[name] = value if name != "models" else [] if value == "[]" else value.split(",")
    if words[0].lower().startswith(tuple(f"{name}=" for name in _FIELDS)):
        raise ValueError("the key itself comes first on its line")
    limits = {name: given.pop(name) for name in _LIMITS if name in given}
    return given | {"key": words[0], "limits": limits}
