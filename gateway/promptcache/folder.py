"""Slots' states on disk. Every method blocks, and may raise OSError. Several gateways may share the folder.

    v1/NAME.state        as llama-server wrote it
    v1/NAME.json         its label. The file's time is that of the last use
    v1/NAME-BYTES.part   being written, with the room that was made for it

Nothing is synced: a file that a power cut has torn fails its checksum.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import structlog
from pydantic import TypeAdapter

from gateway.library.lock import try_lock
from gateway.promptcache.hashes import SlotContent

log = structlog.get_logger()
VERSION = "v1"
MAX_STATES = 4096
MAX_LABEL = 8 * 2**20
LEFT_FREE = 2**30  # of the disk, or a twentieth of a small one
ABANDONED_SECONDS = 600
LOCK_SECONDS = 2
_OURS = re.compile(r"([0-9a-f]{32})(?:\.state|\.json|-(\d{1,18})\.part)")


@dataclass(frozen=True, slots=True)
class StateLabel:
    """The metadata of a saved state. Its fields are a stored format."""

    shelf: str  # its namespace: a digest of its owner and its spec
    model: str
    key: str
    conversation: int
    content: SlotContent
    token_seconds: float  # that reading took
    size: int
    written: float  # Unix time
    checksum: int = 0


_LABEL = TypeAdapter(StateLabel)


def outdates(new: StateLabel, old: StateLabel) -> bool:
    """Whether it is a later turn of the same conversation."""
    return (
        new.shelf == old.shelf
        and new.content.hashes.extends(old.content.hashes)
        and new.content.tokens >= old.content.prompt
    )


class StateFolder:
    def __init__(self, root: Path, size: int, max_age: float) -> None:
        self.path, self._size, self._max_age = root.absolute() / VERSION, size, max_age
        self.labels: dict[str, StateLabel] = {}  # replaced and never changed, so any thread may read it
        self._vouched: dict[str, tuple[int, int, int]] = {}  # files as they were when their checksums held
        self._listed_at = 0
        self._reading = threading.Lock()

    def is_fresh(self, label: StateLabel) -> bool:
        return abs(time.time() - label.written) < self._max_age

    def prepare(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        found = self.path.lstat()
        if self.path.is_symlink() or found.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it is a link, or another user's", str(self.path))
        if found.st_mode & 0o777 != 0o700:
            self.path.chmod(0o700)

    def refresh(self) -> None:
        """Takes in what other gateways have done."""
        if (changed := self.path.stat().st_mtime_ns) != self._listed_at:
            self._list()
            # A second change within the clock's tick would leave the time as it is.
            self._listed_at = changed if time.time_ns() - changed > 10**8 else 0

    def tidy(self) -> None:
        with self._locked():
            self._make_room(0)

    def reserve(self, label: StateLabel) -> Path:
        """An empty file, with room for that state."""
        with self._locked():
            self._make_room(label.size, label)
            part = self.path / f"{secrets.token_hex(16)}-{label.size}.part"
            part.touch(0o600)
        return part

    def copy(self, file: Path, label: StateLabel) -> None:
        part = self.reserve(label)
        with contextlib.suppress(OSError):  # which the commit notices, and cleans up after
            shutil.copyfile(file, part)
        self.commit(part, label)

    def commit(self, part: Path, label: StateLabel) -> None:
        """Makes a reserved file a state, in the place of its conversation's earlier turns."""
        name, state = part.name[:32], self.path / f"{part.name[:32]}.state"
        try:
            if part.stat().st_size != label.size:
                raise OSError(errno.EIO, "the backend wrote only a part of it")
            encoded = _LABEL.dump_json(replace(label, checksum=_checksum(part)))
            with self._locked():
                self._make_room(label.size + len(encoded), label, name)
                part.chmod(0o600)
                part.replace(state)
                self._vouched[name] = _stamp(state)
                state.with_suffix(".json").touch(0o600)
                state.with_suffix(".json").write_bytes(encoded)
                for other, each in self.labels.items():
                    if outdates(label, each):
                        self.remove(other)
                self._list()
        except OSError:
            part.unlink(missing_ok=True)
            self.remove(name)
            raise

    def check_out(self, name: str, label: StateLabel) -> Path:
        """The state's file, if it is as it was written. llama-server would take one with wrong numbers."""
        state = self.path / f"{name}.state"
        try:
            if (stamp := _stamp(state)) != self._vouched.get(name):
                if state.stat().st_size != label.size or _checksum(state) != label.checksum:
                    raise OSError(errno.EIO, "it is damaged", str(state))
                self._vouched[name] = stamp
            os.utime(state.with_suffix(".json"))
        except OSError:
            self.remove(name)
            raise
        return state

    def remove(self, name: str) -> None:
        with self._reading:
            self.labels = {other: each for other, each in self.labels.items() if other != name}
            self._vouched.pop(name, None)
        for suffix in ("json", "state"):
            (self.path / f"{name}.{suffix}").unlink(missing_ok=True)

    def clear(self, matches: Callable[[StateLabel], bool]) -> int:
        with self._locked():
            self._list()
            names = [name for name, label in self.labels.items() if matches(label)]
            for name in names:
                self.remove(name)
            self._make_room(0)
        return len(names)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.prepare()
        descriptor, give_up = os.open(self.path, os.O_RDONLY), time.monotonic() + LOCK_SECONDS
        try:
            while not try_lock(descriptor):
                if time.monotonic() > give_up:
                    raise TimeoutError("another gateway keeps the folder locked")
                time.sleep(0.005)
            yield
        finally:
            os.close(descriptor)

    def _list(self) -> dict[str, os.stat_result]:
        """Our files. Those of other names are left alone."""
        with self._reading:
            files = {}
            for entry in os.scandir(self.path):
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        files[entry.name] = entry.stat()
            labels = {}
            for name in (file.removesuffix(".json") for file in files if file.endswith(".json")):
                if f"{name}.state" in files and files[f"{name}.json"].st_size < MAX_LABEL:
                    with contextlib.suppress(OSError, ValueError):
                        labels[name] = self.labels.get(name) or self._read_label(name)
            self.labels = labels
            self._vouched = {name: stamp for name, stamp in self._vouched.copy().items() if name in labels}
        return files

    def _read_label(self, name: str) -> StateLabel:
        label = _LABEL.validate_json((self.path / f"{name}.json").read_bytes())
        if len(label.content.hashes.sums) != len(label.content.hashes.sizes) or label.content.tokens <= 0:
            raise ValueError("it describes no state")
        return label

    def _make_room(self, room: int, new: StateLabel | None = None, ignored: str = "") -> None:
        """Removes what is broken or too old, and then the least recently used until `room` bytes fit."""
        files, sizes, promised = self._list(), dict[str, int](), 0
        labels = self.labels
        for file, found in files.items():
            name, reserved = file[:32], file[33:].removesuffix(".part")
            if reserved.isdecimal():
                if time.time() - found.st_mtime > ABANDONED_SECONDS:
                    (self.path / file).unlink(missing_ok=True)
                elif name != ignored:
                    promised += max(int(reserved), found.st_size)
            elif name not in labels:
                log.warning("prompt cache dropped a file that it cannot read", file=file)
                self.remove(name)
            elif self.is_fresh(labels[name]):
                sizes[name] = sizes.get(name, 0) + found.st_size
            else:
                self.remove(name)
        held, disk = sum(sizes.values()), shutil.disk_usage(self.path)
        limit = self._size - promised
        if room and not ignored:  # else it is on the disk already
            limit = min(limit, held + disk.free - min(LEFT_FREE, disk.total // 20))
        if room > max(limit, 0):
            raise OSError(errno.ENOSPC, f"there is no room for {room} bytes")
        stays = {name: not (new and outdates(new, labels[name])) for name in sizes}
        order = sorted(sizes, key=lambda name: (stays[name], files[f"{name}.json"].st_mtime_ns))
        for count, name in enumerate(order):
            if held + room <= limit and len(order) - count < MAX_STATES:
                break
            self.remove(name)
            held -= sizes[name]


def _stamp(file: Path) -> tuple[int, int, int]:
    found = file.stat()
    return found.st_ino, found.st_size, found.st_ctime_ns


def _checksum(file: Path) -> int:
    running = 0
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(2**20):
            running = zlib.crc32(block, running)
    return running
