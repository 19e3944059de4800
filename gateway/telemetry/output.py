"""Output that neither blocks nor fails, whatever becomes of the pipe, disk or terminal behind it."""

import io
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

BACKLOG_BYTES = 2**20
GATHER_SECONDS = 0.05  # between writes, so that a busy gateway does not wake the thread for each line
CLOSE_SECONDS = 1


class NonBlockingOutput(io.RawIOBase):
    """A stream that a thread writes. Lines that find no room, or fail, are dropped and counted."""

    def __init__(self, stream: TextIO) -> None:
        self.on_drop: Callable[[int], None] = lambda lines: None
        self._descriptor, self._encoding = stream.fileno(), stream.encoding
        self._backlog: deque[bytes] = deque()
        self._added = self._taken = 0  # bytes; the thread changes only the second
        self._torn = False  # a line was written in part
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._pump, name="output", daemon=True)
        self._thread.start()

    def as_text(self) -> TextIO:
        return io.TextIOWrapper(self, self._encoding, "backslashreplace", line_buffering=True)  # type: ignore[type-var]

    def write(self, data: Any) -> int:
        if self._added - self._taken > BACKLOG_BYTES:
            self.on_drop(data.count(b"\n"))
        else:
            self._added += len(data)
            self._backlog.append(data)
            if not self._wanted.is_set():
                self._wanted.set()
        return len(data)

    def close(self) -> None:
        """Waits a moment for the last lines."""
        if not self.closed:
            super().close()
            self._wanted.set()
            self._thread.join(CLOSE_SECONDS)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _pump(self) -> None:
        while self._backlog or not self.closed:
            if not self._backlog:
                self._wanted.wait()
            self._wanted.clear()
            data = b"".join([self._backlog.popleft() for _ in range(len(self._backlog))])
            self._write_out(data)
            self._taken += len(data)
            time.sleep(GATHER_SECONDS)

    def _write_out(self, data: bytes) -> None:
        start = int(self._torn)
        data, at = b"\n" * start + data, 0
        while at < len(data):
            try:
                at += os.write(self._descriptor, data[at:])
            except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                self.on_drop(data.count(b"\n", max(at, start)))
                break
        if at:
            self._torn = at < len(data) and not data.endswith(b"\n", 0, at)
