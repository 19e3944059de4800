"""The worker's job for a model: download its GGUF, or download its safetensors and convert them."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import Progress
from gateway.store.container import read_container
from gateway.store.convert.recipe import SETTINGS_FILES, Unconvertible, require
from gateway.store.convert.write import choose_recipe, write_gguf
from gateway.store.disk import publish
from gateway.store.failure import unavailable
from gateway.store.header import read_card
from gateway.store.hub import Revision
from gateway.store.job import OnProgress
from gateway.store.shelf import Shelf
from gateway.store.source import HubSource, is_gguf, pick_files

MAX_CHECKPOINT_BYTES = 4 << 30
MAX_SETTINGS_BYTES = 64 << 20
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def download(scratch: Path, report: OnProgress, *, models: str, source: str, projector: bool) -> None:
    shelf = Shelf(Path(models), HubSource.parse(source), projector)
    revision = Revision.latest(shelf.source.repository)
    if projector or any(map(is_gguf, revision.sizes)):
        first = _download_gguf(shelf, revision, scratch, report)
    else:
        try:
            first = _convert(shelf, revision, scratch, report)
        except Unconvertible as reason:
            raise unavailable(
                f"{shelf.source} holds no GGUF, and cannot be converted because {reason}. "
                "Bring a GGUF: name a GGUF repository or file, or make one with llama.cpp's "
                "convert_hf_to_gguf.py."
            ) from reason
    (read_container if projector else read_card)(first)
    shelf.record(first, scratch)


def _download_gguf(shelf: Shelf, revision: Revision, scratch: Path, report: OnProgress) -> Path:
    names = pick_files(shelf.source, revision.sizes, projector=shelf.projector)
    home = shelf.folder / revision.commit
    # An interrupted fetch, or another spelling of the source, may have brought some shards already.
    wanted = [name for name in names if _size(home / name) != revision.sizes[name]]
    _check_space(shelf, sum(revision.sizes[name] for name in wanted))
    for name in wanted:
        file = revision.download(name, scratch, report)
        try:
            read_container(file)
        except GatewayError as error:
            raise unavailable(
                f"{name} in {revision.repository} is damaged or is not GGUF. Choose another file."
            ) from error
        publish(file, home / name)
    return home / names[0]


def _convert(shelf: Shelf, revision: Revision, scratch: Path, report: OnProgress) -> Path:
    weights = sorted(filter(_WEIGHTS.fullmatch, revision.sizes))
    if "model.safetensors" in weights:  # some repositories keep a sharded copy as well
        weights = ["model.safetensors"]
    size = sum(revision.sizes[name] for name in weights)
    require(weights and "config.json" in revision.sizes, "it lacks config.json or model.safetensors")
    require(size <= MAX_CHECKPOINT_BYTES, f"its weights take {size / 2**30:.1f} GiB, and the limit is 4 GiB")
    require(shelf.source.selector.upper() in ("", "Q8_0"), "the converter writes only Q8_0")
    for name in SETTINGS_FILES:
        if name in revision.sizes:
            require(revision.sizes[name] <= MAX_SETTINGS_BYTES, f"its {name} is larger than 64 MiB")
            revision.download(name, scratch)
    recipe = choose_recipe(scratch)

    _check_space(shelf, size + size * 6 // 10)  # Q8_0 is a little over half of BF16
    files = [revision.download(name, scratch, report) for name in weights]
    draft, label = scratch / "converting", f"{revision.repository} to GGUF"
    write_gguf(recipe, files, draft, lambda done, total: report(Progress(label, done, total)))
    target = shelf.folder / revision.commit / f"{revision.repository.partition('/')[2]}-Q8_0.gguf"
    publish(draft, target)
    return target


def _size(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return None


def _check_space(shelf: Shelf, needed: int) -> None:
    free = shutil.disk_usage(shelf.folder).free
    if needed > free:
        raise unavailable(
            f"{shelf.source} needs {needed / 2**30:.1f} GiB, and {shelf.models} has {free / 2**30:.1f} GiB "
            "free. Free some space, or point XDG_CACHE_HOME at a larger disk."
        )
