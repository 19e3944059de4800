"""The first tier of saved states: files that exist only in this process's memory.

They have no name in any folder, and the kernel frees them however the gateway ends. A backend reaches one
through /proc, so there is no such tier outside Linux.
"""

import contextlib
import errno
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from gateway.promptcache.folder import StateLabel

AVAILABLE = hasattr(os, "memfd_create")
MAX_STATES = 256  # each holds a file descriptor


class MemoryTier:
    def __init__(self, limit: Callable[[], int]) -> None:
        """`limit` gives the bytes that it may hold now, which is less while more models are loaded."""
        self.limit = limit
        self.labels: dict[str, StateLabel] = {}  # the least recently used first
        self._files: dict[str, int] = {}
        self._reserved = 0

    @property
    def used(self) -> int:
        return self._reserved + sum(label.size for label in self.labels.values())

    @contextlib.contextmanager
    def writing(self, size: int) -> Iterator[Path]:
        """An empty file with room for so many bytes. It is lost unless it is kept. Raises OSError."""
        if self._reserved + size > self.limit():
            raise OSError(errno.ENOMEM, f"there is no memory for {size} bytes")
        self.trim(size)
        self._reserved += size
        try:
            with _path_of(os.memfd_create("prompt")) as path:
                yield path
        finally:
            self._reserved -= size

    def keep(self, path: Path, label: StateLabel) -> None:
        name = secrets.token_hex(16)
        self._files[name], self.labels[name] = os.dup(int(path.name)), label

    def reading(self, name: str, touch: bool = True) -> contextlib.AbstractContextManager[Path]:
        """The state's file, which stays what it is meanwhile, even if the state is removed."""
        if touch:
            self.labels[name] = self.labels.pop(name)
        return _path_of(os.dup(self._files[name]))

    def remove(self, matches: Callable[[StateLabel], bool]) -> int:
        names = [name for name, label in self.labels.items() if matches(label)]
        for name in names:
            del self.labels[name]
            os.close(self._files.pop(name))
        return len(names)

    def trim(self, room: int = 0) -> None:
        """The key that holds the most loses its least recently used, so that none can push the others out."""
        while self.labels and (self.used + room > self.limit() or len(self.labels) >= MAX_STATES):
            held = Counter[str]()
            for label in self.labels.values():
                held[label.key] += label.size if len(self.labels) < MAX_STATES else 1
            oldest = max(self.labels.values(), key=lambda label: held[label.key])
            self.remove(lambda label: label is oldest)  # noqa: B023


@contextlib.contextmanager
def _path_of(descriptor: int) -> Iterator[Path]:
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)
