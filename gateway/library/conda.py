"""Installs conda-forge packages into a folder that is either complete or absent."""

import json
from collections.abc import Sequence
from pathlib import Path

from gateway.core.model import OnProgress
from gateway.library.failure import unavailable, writing_to
from gateway.library.job import worker_in

RECEIPT = "llama-gateway.json"


async def install(
    specs: list[str],
    prefix: Path,
    on_progress: OnProgress | None = None,
    *,
    fallbacks: Sequence[list[str]] = (),
    label: str = "",
    channel: str = "conda-forge",
) -> None:
    """Make `prefix` hold `specs`, or else the first of `fallbacks` that the channel can satisfy.

    Returns at once, without the network, if an earlier call installed any of them there.
    """
    prefix = prefix.absolute()
    label = label or ", ".join(specs)
    choices = [specs, *fallbacks]
    if _installed(prefix) in choices:
        return
    with writing_to(prefix.parent):
        lock, scratch = (prefix.with_name(f".{prefix.name}.{each}") for each in ("lock", "partial"))
        async with worker_in(lock, scratch, on_progress) as worker:
            installed = _installed(prefix)
            if installed in choices:
                return
            if installed is None and prefix.exists() and any(prefix.iterdir()):
                raise unavailable(
                    f"{prefix} holds files that the gateway did not install. Remove the folder."
                )
            await worker.run("packages:install", channel=channel, choices=choices, prefix=prefix, label=label)


def _installed(prefix: Path) -> list[str] | None:
    try:
        return list(json.loads((prefix / RECEIPT).read_bytes())["specs"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
