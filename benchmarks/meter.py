"""The CPU time and memory of a process and all that it started. Linux only."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")
MIB = 2**20
SETTLE_SECONDS = 0.05  # a proxy logs and cleans up after the client has its answer
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Meter:
    pid: int
    leave_out: Collection[int] = ()  # the processes that run a model

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._tree():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                reaped = process.cpu_times()
                total += time.clock_gettime(_cpu_clock(process.pid))
                total += reaped.children_user + reaped.children_system
        return total

    def resident_mib(self) -> float:
        total = 0
        for process in self._tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / MIB

    async def cpu_of(self, work: Awaitable[T]) -> tuple[float, T]:
        before = self.cpu_seconds()
        result = await work
        await asyncio.sleep(SETTLE_SECONDS)
        return self.cpu_seconds() - before, result

    async def peak_of(self, work: Awaitable[T]) -> tuple[float, T]:
        """The most MiB that were resident during `work`."""
        task, peak = asyncio.ensure_future(work), 0.0
        while not task.done():
            await asyncio.wait([task], timeout=SAMPLE_SECONDS)
            peak = max(peak, self.resident_mib())
        return peak, task.result()

    def reset_peak(self) -> float:
        """Returns the MiB that are resident now."""
        for process in self._tree():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return self.peak_mib()

    def peak_mib(self) -> float:
        """The sum of each process's peak, by the kernel's own record, which misses no short one."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._tree())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024

    def _tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [each for each in (root, *root.children(recursive=True)) if each.pid not in self.leave_out]


def _cpu_clock(pid: int) -> int:
    """What clock_getcpuclockid(3) returns. It counts nanoseconds, where /proc counts hundredths."""
    return ~pid << 3 | 2
