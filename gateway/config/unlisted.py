"""The models that the file does not list: those in `models_dir`, and those on the command line."""

import re
from collections.abc import Sequence
from pathlib import Path

from gateway.config.fields import in_folder
from gateway.config.settings import ModelSettings, Settings
from gateway.core.model import name_key
from gateway.core.types import Json

# Hidden files, projectors and the later shards of a split model are not models of their own.
_NO_MODEL = re.compile(r"^\.|mmproj|-(?!00001)\d{5}-of-\d{5}", re.IGNORECASE)


def default_name(source: str) -> str:
    """The name of a model that was given only by its source."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.rpartition("/")[2], flags=re.IGNORECASE)
    return re.sub(r"\s+", "-", name)


def in_models_dir(settings: Settings) -> dict[str, ModelSettings]:
    """A name or an alias in the config wins over a file of that name."""
    if settings.models_dir is None:
        return {}
    try:
        paths = sorted(settings.models_dir.iterdir())
    except OSError as error:
        raise ValueError(f"models_dir: cannot list {settings.models_dir}: {error.strerror}") from None
    found: Json = {}
    taken = {name_key(label) for name, model in settings.models.items() for label in (name, *model.aliases)}
    for path in paths:
        name = default_name(path.name)
        if path.suffix.lower() == ".gguf" and not _NO_MODEL.search(path.stem) and name_key(name) not in taken:
            found[name] = {"source": str(path)}
            taken.add(name_key(name))
    return _validated(found)


def on_command_line(settings: Settings, arguments: Sequence[str]) -> dict[str, ModelSettings]:
    """Each is preloaded. One that is given by its source replaces a configured model of the same name."""
    configured: dict[str, ModelSettings] = {}
    new: Json = {}
    for given in arguments:
        if name := settings.names.exact(given):
            configured[name] = settings.models[name].model_copy(update={"preload": True})
            continue
        name, source = default_name(given), _source_of(given)
        other = new.setdefault(name, {"source": source, "preload": True})["source"]
        if other != source:
            raise ValueError(f"{other} and {source} would both be named `{name}`; name them in a config")
    return configured | _validated(new)


def _source_of(given: str) -> str:
    if given.lower().startswith("hf:"):
        return given
    if (file := in_folder(Path(given), Path.cwd())).is_file():
        return str(file)
    raise ValueError(f"{given}: a model is a GGUF file, hf:owner/repo, or a name in the config")


def _validated(models: Json) -> dict[str, ModelSettings]:
    return Settings.model_validate({"models": models}).models
