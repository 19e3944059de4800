"""How finished work comes into view: flushed to disk, then renamed."""

import os
import shutil
from pathlib import Path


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
