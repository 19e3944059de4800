"""Work on disk: room for it, and how it comes into view once finished."""

import hashlib
import os
import shutil
import tempfile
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


def write(target: Path, content: bytes) -> None:
    """Makes or replaces a small file, whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        Path(scratch, "draft").write_bytes(content)
        publish(Path(scratch, "draft"), target)


def name_for(text: str | Path) -> str:
    """A file name that stands for any text."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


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
