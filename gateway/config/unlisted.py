"""The models that the file does not list: those in `models_dir`, and those on the command line."""

import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from gateway.config.fields import in_folder, scheme_of
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.model import name_key
from gateway.core.types import Json

MAX_FOLDERS = 1000
LONGEST_NAME = 200
# Projectors, drafts and the later shards of a split model are not models of their own.
_NO_MODEL = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|-(?!00001)\d{5}-of-\d{5}", re.IGNORECASE)


def default_name(source: str) -> str:
    """The name of a model that was given only by its source."""
    if scheme_of(source) == "ollama":
        return source.partition(":")[2]
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.rpartition("/")[2], flags=re.IGNORECASE)
    return re.sub(r"\s+", "-", name)


def with_models_dir(settings: Settings) -> Settings:
    """A name or an alias in the config wins over a file's, and a file at the top over a deeper one."""
    if (top := settings.models_dir) is None:
        return settings
    listing = search(top)
    taken = {name_key(label) for name, model in settings.models.items() for label in (name, *model.aliases)}
    models = [path for paths in listing.values() for path in paths if not _NO_MODEL.search(path.stem)]
    # Several may be links to one file, as in Hugging Face's snapshots.
    first_links = {os.path.realpath(path): path for path in reversed(models)}
    models = [path for path in models if path.parent == top or first_links[os.path.realpath(path)] == path]
    namesakes = Counter(name_key(default_name(path.name)) for path in models)
    found: Json = {}
    for path in models:
        name = default_name(path.name)
        if path.parent != top and namesakes[name_key(name)] > 1:
            name = re.sub(r"\s+", "-", f"{path.parent.relative_to(top)}/{name}")[-LONGEST_NAME:]
        if name_key(name) not in taken:
            projector = None if path.parent == top else _projector(listing[path.parent])
            found[name] = {"source": str(path), "mmproj": projector}
            taken.add(name_key(name))
    return settings.having_searched(list(listing)).with_models(_validated(found))


def search(top: Path) -> dict[Path, list[Path]]:
    """The GGUF files of each folder, nearest the top first. Each folder is watched, so there is a limit."""
    listing: dict[Path, list[Path]] = {}
    folders, seen = deque([top]), {os.path.realpath(top)}
    while folders and len(listing) < MAX_FOLDERS:
        files = listing[folder := folders.popleft()] = []
        try:
            with os.scandir(folder) as scanned:
                entries = sorted((each for each in scanned if each.name[0] != "."), key=os.fspath)
        except OSError as error:
            if folder == top:
                raise ValueError(f"models_dir: cannot list {top}: {error.strerror}") from None
            continue  # as lost+found; `check-config` names it
        for entry in entries:
            if not os.path.isdir(entry):  # noqa: PTH112  # the others raise for a link to itself
                files += [Path(entry)] if entry.name.lower().endswith(".gguf") else []
            elif (real := os.path.realpath(entry)) not in seen:
                seen.add(real)
                folders.append(Path(entry))
    return listing


def _projector(files: list[Path]) -> str | None:
    """A folder with one model and one projector is one download."""
    projectors = [path for path in files if "mmproj" in path.name.lower()]
    models = [path for path in files if not _NO_MODEL.search(path.stem)]
    return str(projectors[0]) if len(projectors) == len(models) == 1 else None


def on_command_line(settings: Settings, arguments: Sequence[str]) -> dict[str, ModelSettings]:
    """Each is preloaded. One that is given by its source replaces a configured model of the same name."""
    configured: dict[str, ModelSettings] = {}
    new: Json = {}
    for given in arguments:
        if name := settings.names.exact(given):
            name = settings.base_of(name)
            configured[name] = settings.models[name].model_copy(update={"preload": True})
            continue
        name, source = default_name(given), _source_of(given)
        other = new.setdefault(name, {"source": source, "preload": True})["source"]
        if other != source:
            raise ValueError(f"{other} and {source} would both be named `{name}`; name them in a config")
    return configured | _validated(new)


def _source_of(given: str) -> str:
    if scheme_of(given):
        return given
    if (file := in_folder(Path(given), Path.cwd())).is_file():
        return str(file)
    raise ValueError(f"{given}: no such file; a model is a GGUF file, hf:owner/repo, or a name in the config")


def _validated(models: Json) -> dict[str, ModelSettings]:
    return Settings.model_validate({"models": models}).models
