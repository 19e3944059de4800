"""Reads the header of a file that came over the network, under caps. For the worker process only."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gateway.core.model import Card, OnProgress
from gateway.library.failure import unavailable
from gateway.library.models.architecture import check_architecture
from gateway.library.models.container import read_container
from gateway.library.models.header import read_card
from gateway.library.models.modelfile import ADVICE, check_usable
from gateway.library.models.ollama_store import Modelfile

_BYTES, _SECONDS = 2**30, 60


@contextmanager
def capped() -> Iterator[None]:
    """Lets this process take only so much more memory and CPU time."""
    caps = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + _BYTES,
        resource.RLIMIT_CPU: int(time.process_time()) + _SECONDS,
    }
    before = {kind: resource.getrlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        with suppress(ValueError):  # a lower cap is already in force
            resource.setrlimit(kind, (cap, before[kind][1]))
    try:
        yield
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)


def vetted(file: Path, server: str | None) -> Card | None:
    """The card of a model that `server` can run, or None for a projector. Refuses any other file."""
    with capped():
        header = read_container(file)
        if header.keys.get("general.architecture") == "clip":
            return None
        card = read_card(file)
    if any(name.startswith("v.") for name in header.tensors):
        raise unavailable(f"Its GGUF has the vision encoder built in, which only Ollama reads. {ADVICE}")
    if server:
        check_architecture(Path(server), card.architecture, ADVICE)
    return card


def vet_upload(scratch: Path, report: OnProgress, *, file: str, server: str, template: str) -> str:
    """Returns the key of the config that can name the file. `template` is that of its Modelfile."""
    card = vetted(Path(file), server)
    check_usable(Modelfile(Path(file), template=template), card)
    return "source" if card else "mmproj"
