"""Measures what a backend's process does while it says nothing."""

import contextlib

import psutil


class ProcessMeter:
    """Each call gives the CPU seconds of its busiest thread, and the bytes read and written, since the last.

    Children count, in case it is a wrapper script. What the system does not tell counts as nothing.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._moved = pid, 0
        self._threads: dict[tuple[int, int], float] = {}

    def __call__(self) -> tuple[float, int]:
        threads, moved = {}, 0
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no `io_counters`
            parent = psutil.Process(self._pid)
            family = parent, *parent.children(True)
            threads = {(one.pid, t.id): t.user_time + t.system_time for one in family for t in one.threads()}
            moved = sum(io.read_chars + io.write_chars for io in (one.io_counters() for one in family))
        ran = max((seconds - self._threads.get(key, 0) for key, seconds in threads.items()), default=0)
        self._threads, self._moved, before = threads, moved, self._moved
        return ran, moved - before
