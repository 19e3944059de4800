"""The worker's job for a model: download its GGUF, or download its safetensors and convert them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import OnProgress
from gateway.store.container import read_container
from gateway.store.disk import check_space, publish
from gateway.store.failure import unavailable
from gateway.store.header import read_card
from gateway.store.hollow import HollowRevision
from gateway.store.hub import Revision
from gateway.store.shelf import Shelf
from gateway.store.source import HubSource, is_gguf, pick_files


def download(
    scratch: Path, report: OnProgress, *, models: str, source: str, projector: bool, hollow: bool = False
) -> None:
    shelf = Shelf(Path(models), HubSource.parse(source), projector)
    revision = (HollowRevision if hollow else Revision).latest(shelf.source.repository)
    if not any(map(is_gguf, revision.sizes)):
        _convert(shelf, revision, scratch, report)
        return
    first = _download_gguf(shelf, revision, scratch, report)
    if not projector:
        read_card(first)
    elif read_container(first).keys.get("general.architecture") != "clip":
        raise unavailable(f"{first.name} is not a projector. Write `mmproj: hf:{shelf.source.repository}`.")
    shelf.record(first, scratch)


def _convert(shelf: Shelf, revision: Revision, scratch: Path, report: OnProgress) -> None:
    """A model and its projector come from the same weights, so a fetch of either stores both."""
    from gateway.store.convert.checkpoint import convert  # only a conversion pays for numpy

    model, projector = convert(shelf, revision, scratch, report)
    read_card(model)
    if projector:
        replace(shelf, projector=True).record(projector, scratch)
    replace(shelf, projector=False).record(model, scratch, projector)


def _download_gguf(shelf: Shelf, revision: Revision, scratch: Path, report: OnProgress) -> Path:
    names = pick_files(shelf.source, revision.sizes, projector=shelf.projector)
    home = shelf.folder / revision.commit
    # An interrupted fetch, or another spelling of the source, may have brought some shards already.
    wanted = [name for name in names if _size(home / name) != revision.sizes[name]]
    check_space(shelf.source, scratch, sum(map(revision.cost, wanted)))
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


def _size(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return None
