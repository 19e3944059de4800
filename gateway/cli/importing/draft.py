"""The two sides of an import: another program's file as it is read, and our config as it is written."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from gateway.config.fields import Name
from gateway.config.load import ConfigError, message_of, odd_space, read_text, read_yaml, written_for
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.types import Json

_MODELS = TypeAdapter(dict[Name, ModelSettings])
_COMMENT = textwrap.TextWrapper(108, "# ", "#   ", break_on_hyphens=False, break_long_words=False)
_SHAPES = {
    dict: "`key: value` entries",
    list: "a list",
    str: "text",
    int: "a whole number",
    bool: "true or false",
}


class Foreign:
    """A mapping in another program's file. It knows which of its keys were never taken."""

    def __init__(self, data: Any, file: Path, where: str = "") -> None:
        if not isinstance(data, dict):
            raise ConfigError(f"{file}: {where.rstrip('.')!r} must be {_SHAPES[dict]}")
        self.rest: Json = dict(data)
        self.file, self._where = file, where
        self._sections: dict[str, Foreign] = {}

    @classmethod
    def read(cls, file: Path, tool: str) -> "Foreign":
        text = read_text(file)
        try:
            data = json.loads(json.dumps(read_yaml(text, file)))  # for keys that are all text
        except ConfigError as error:
            raise ConfigError(f"{odd_space(text, file)}{error}") from None
        except (TypeError, RecursionError) as error:
            raise ConfigError(f"{file}: it holds what no config does: {error}") from None
        if (other := written_for(data)) != tool:
            advice = f"run `llama-gateway import {other} {file}`" if other else "it lists no such models"
            raise ConfigError(f"{file}: this is no config of {tool}; {advice}")
        return cls(data, file)

    def take(self, key: str, shape: type) -> Any:
        """None if it is absent, or empty for a list or a mapping. Keys ignore case, as ours do."""
        value = self.rest.pop(next((each for each in self.rest if each.lower() == key.lower()), key), None)
        if shape is str and type(value) in (int, float):
            return str(value)
        if shape is int and isinstance(value, str) and value.removeprefix("-").isdecimal():
            return int(value[:18])
        if value is not None and not isinstance(value, shape):
            raise ConfigError(f"{self.file}: {self._where + key!r} must be {_SHAPES[shape]}")
        return shape() if value is None and shape in (dict, list) else value

    def section(self, key: str) -> "Foreign":
        self._sections[key] = Foreign(self.take(key, dict), self.file, f"{self._where}{key}.")
        return self._sections[key]

    def unread(self) -> Iterator[str]:
        """Only the keys, since a value may be a secret."""
        yield from self.rest
        for name, section in self._sections.items():
            yield from (f"{name}.{key}" for key in section.unread())


class Draft:
    """A config that is valid at every step, and the comments that go with it."""

    def __init__(self) -> None:
        self.top: Json = {}
        self.models: dict[str, Json] = {}
        self._settings = Settings()
        self._notes: defaultdict[str | None, list[str]] = defaultdict(list)

    def find(self, name: object) -> str | None:
        return self._settings.names.exact(str(name))

    def note(self, text: str, model: str | None = None) -> None:
        self._notes[model].append(text)

    def note_unread(self, foreign: Foreign, model: str | None = None) -> None:
        if keys := ", ".join(foreign.unread()):
            self.note(f"Not carried over: {keys}.", model)

    def leave_out(self, name: str, why: object) -> None:
        self._notes[None].append(f"Left out: the model {name}: {why}")

    def set(self, key: str, value: Any) -> None:
        """A top-level key. Raises ConfigError for refused `api_keys`, whose loss would open the gateway."""
        try:
            Settings.model_validate({key: value})
            self.top |= {key: value} if value else {}
        except ValueError as error:
            if key == "api_keys":
                raise ConfigError(f"cannot import the keys: {_reason(error)}") from None
            self.note(f"Not carried over: {key}: {_reason(error)}.")

    def add(self, name: str, needed: Json, **optional: Any) -> bool:
        """Adds a model, unless one of the `needed` keys is refused."""
        if why := "its name is taken" if self.find(name) else self._try(name, needed):
            self.leave_out(name, f"{why}.")
            return False
        self.extend(name, **optional)
        return True

    def extend(self, name: str, **keys: Any) -> None:
        """Adds keys to a model, or items to its keys. Each item is judged by itself, but for `args`."""
        for key, value in keys.items():
            parts = [(key, value)] if value not in (None, []) else []
            if isinstance(value, dict):
                parts = [(f"{key}.{each}", {each: value[each]}) for each in value]
            elif isinstance(value, list) and key != "args":
                parts = [(f"{key} {each}", [each]) for each in value]
            for label, part in parts:
                old = self.models[name].get(key)
                if old and isinstance(part, dict):
                    part = old | part
                elif old and isinstance(part, list):
                    part = old + [x for x in part if key == "args" or x not in old]
                if why := self._try(name, self.models[name] | {key: part}):
                    self.note(f"Not carried over: {label}: {why}.", name)

    def render(self) -> str:
        models = "".join(self._comments(name) + _yaml({name: each}) for name, each in self.models.items())
        orphans = "".join(self._comments(name) for name in list(self._notes) if name not in self.models)
        top = _yaml(self.top) if self.top else ""
        return orphans + top + (f"models:\n{textwrap.indent(models, '  ')}" if models else "models: {}\n")

    def _try(self, name: str, entry: Json) -> str | None:
        """Keeps the entry, or says why not."""
        try:
            self._settings = self._settings.with_models(_MODELS.validate_python({name: entry}))
        except ValueError as error:
            return _reason(error)
        self.models[name] = entry
        return None

    def _comments(self, name: str | None) -> str:
        """A line break in a foreign name must not end its comment."""
        notes = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in it) for it in self._notes[name])
        return "".join(f"{_COMMENT.fill(note)}\n" for note in notes)


def _yaml(data: Json) -> str:
    """Block style, so that what is printed apart makes one document; and through JSON, for no anchors."""
    return yaml.safe_dump(json.loads(json.dumps(data)), sort_keys=False, width=106)


def _reason(error: ValueError) -> str:
    return message_of(error.errors()[0]) if isinstance(error, ValidationError) else str(error)
