"""Writes a file under `state` so that a crash at any moment leaves either the old content or the new."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Makes the folder and locks it against other writers, from a read to its write. It blocks."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)  # which makes a rename last
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    """To be called within `exclusively(path.parent)`. Only the folder's owner can read the file."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if os.geteuid() == 0:  # a command under sudo must not lock the service out
            os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
