"""The worker's job for a model: download its GGUF, or download its safetensors and convert them."""

from dataclasses import replace
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import OnProgress
from gateway.library.disk import check_space, publish
from gateway.library.failure import unavailable
from gateway.library.models.architecture import check_architecture
from gateway.library.models.container import Container, read_container
from gateway.library.models.header import read_card
from gateway.library.models.hollow import HollowRevision
from gateway.library.models.hub import Revision
from gateway.library.models.huggingface import HubModel
from gateway.library.models.source import HubSource, is_gguf, pick_files, projector_for
from gateway.library.models.vetting import capped


def download(
    scratch: Path,
    report: OnProgress,
    *,
    models: str,
    source: str,
    projector: bool,
    hollow: bool = False,
    with_projector: bool = False,
    server: str | None = None,
) -> None:
    """`server` is the llama-server that must know the model's architecture."""
    stored = HubModel(Path(models), HubSource.parse(source), projector)
    revision = (HollowRevision if hollow else Revision).latest(stored.source.repository)
    if not any(map(is_gguf, revision.sizes)):
        _convert(stored, revision, scratch, report)
        return
    names = pick_files(stored.source, revision.sizes, projector=projector)
    home = stored.folder / revision.commit
    if server:
        start = HollowRevision(revision.repository, revision.commit, revision.sizes, revision.cached)
        header = _read(start.download(names[0], scratch / "header"), revision)
        architecture = header.keys.get("general.architecture")
        if isinstance(architecture, str) and architecture != "clip":  # `read_card` explains those
            check_architecture(Path(server), architecture)
    offered = None if projector else projector_for(names[0], revision.sizes)
    own = offered if with_projector else None
    _download_ggufs([*names, *filter(None, [own])], home, revision, scratch, report)
    first = home / names[0]
    if not projector:
        with capped():
            read_card(first)
    elif not _is_projector(first):
        raise unavailable(f"{first.name} is not a projector. Write `mmproj: hf:{stored.source.repository}`.")
    sees = home / own if own and _is_projector(home / own) else None
    stored.record(first, sees, **({"projector_skipped": True} if offered != own else {}))


def _convert(stored: HubModel, revision: Revision, scratch: Path, report: OnProgress) -> None:
    """A model and its projector come from the same weights, so a fetch of either stores both."""
    from gateway.library.models.convert.checkpoint import convert, weights_of  # which import numpy

    model, projector = convert(stored, revision, scratch, report)
    read_card(model)
    if projector:
        replace(stored, projector=True).record(projector)
    coming = sum(revision.sizes[name] for name in weights_of(revision) if name not in revision.cached)
    notes = {"checkpoint_bytes": coming} if isinstance(revision, HollowRevision) else {}
    replace(stored, projector=False).record(model, projector, **notes)


def _download_ggufs(
    names: list[str], home: Path, revision: Revision, scratch: Path, report: OnProgress
) -> None:
    # An interrupted fetch, or another spelling of the source, may have brought some shards already.
    sizes = {name: (home / name).stat().st_size for name in names if (home / name).exists()}
    wanted = [name for name in names if sizes.get(name) != revision.sizes[name]]
    check_space(revision.repository, scratch, sum(map(revision.cost, wanted)))
    for name in wanted:
        file = revision.download(name, scratch, report)
        _read(file, revision)
        publish(file, home / name)


def _read(file: Path, revision: Revision) -> Container:
    try:
        with capped():
            return read_container(file)
    except GatewayError as error:
        raise unavailable(
            f"{file.name} in {revision.repository} is damaged or is not GGUF. Choose another file."
        ) from error


def _is_projector(file: Path) -> bool:
    return read_container(file).keys.get("general.architecture") == "clip"
