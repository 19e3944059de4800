"""Work on disk: room for it, and how it comes into view once finished."""

import os
import shutil
from pathlib import Path

from gateway.library.failure import unavailable

_SPARE = 2**26  # left for the state and the logs


def publish(finished: Path, target: Path) -> None:
    """Move a file or a folder into place, so that not even a power cut leaves half of it there."""
    for path in [finished, *finished.rglob("*")]:
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    target.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(target)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def free_space(folder: Path) -> int:
    """What may be taken of the disk that the folder is on, or would be on."""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return max(shutil.disk_usage(existing).free - _SPARE, 0)


def check_space(what: object, folder: Path, needed: int) -> None:
    free = free_space(folder)
    if needed > free:
        raise unavailable(
            f"{what} needs {needed / 2**30:.1f} GiB, and the disk of {folder.parent} has "
            f"{free / 2**30:.1f} GiB free. Free some space, or point XDG_CACHE_HOME at a larger disk."
        )
