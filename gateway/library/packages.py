"""The worker's job for a conda environment: solve, download and link with py-rattler."""

import asyncio
import itertools
import json
from pathlib import Path
from typing import cast

import rattler
from rattler.exceptions import SolverError

from gateway.core.model import OnProgress, Progress
from gateway.library.conda import RECEIPT
from gateway.library.disk import publish
from gateway.library.failure import unavailable


def install(
    scratch: Path, report: OnProgress, *, channel: str, choices: list[list[str]], prefix: str, label: str
) -> None:
    draft, target = scratch / "prefix", Path(prefix)
    try:
        specs = asyncio.run(_install(channel, choices, draft, target, label, report))
    except SolverError as error:
        raise unavailable(
            f"{channel} has no {label} for this machine ({_brief(error)}). "
            "Choose another version, or install the program yourself."
        ) from error
    except Exception as error:  # rattler's errors share no base class
        raise unavailable(
            f"Cannot install {label} from {channel} ({_brief(error)}). "
            "Check the network and the free disk space, or install the program yourself."
        ) from error
    (draft / RECEIPT).write_text(json.dumps({"specs": specs}))
    if target.exists():
        target.replace(scratch / "replaced")
    publish(draft, target)


def search(scratch: Path, report: OnProgress, *, channel: str, spec: str) -> str:
    """The file name of a package that matches, or nothing."""
    gateway, platforms = rattler.Gateway(scratch), [rattler.Platform.current()]
    try:
        found = asyncio.run(gateway.query([channel], platforms, [spec], recursive=False))
    except Exception as error:
        raise unavailable(f"Cannot reach {channel} ({_brief(error)}).") from error
    return next((record.file_name for records in found for record in records), "")


async def _install(
    channel: str, choices: list[list[str]], draft: Path, target: Path, label: str, report: OnProgress
) -> list[str]:
    client = rattler.Client.default_client()
    # Both of rattler's caches lie in the scratch folder, so nothing that a killed run wrote is trusted.
    gateway, machine = (
        rattler.Gateway(draft.parent / "repodata", client=client),
        rattler.VirtualPackage.detect(),
    )
    for specs in choices:
        try:
            records = await rattler.solve([channel], specs, gateway, virtual_packages=machine)
            break
        except SolverError:
            if specs is choices[-1]:
                raise
    downloads = _Downloads(label, sum(record.size or 0 for record in records), report)
    report(Progress(label, 0, downloads.total))
    await rattler.install(
        records,
        draft,
        alternative_target_prefix=target,
        cache_dir=draft.parent / "packages",
        client=client,
        show_progress=False,
        reporter=cast(rattler.InstallerReporter, downloads),  # its methods are optional
    )
    report(Progress(label, downloads.total, downloads.total))
    return specs


class _Downloads:
    """Sums the parallel downloads into one figure."""

    def __init__(self, label: str, total: int, report: OnProgress) -> None:
        self._label, self.total, self._report = label, total, report
        self._ids, self._received = itertools.count(), dict[int, int]()

    def on_download_start(self, cache_entry: int) -> int:
        return next(self._ids)

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._received[download_idx] = progress
        if (done := sum(self._received.copy().values())) < self.total:  # other threads report meanwhile
            self._report(Progress(self._label, done, self.total))


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
