"""How the serving process treats its memory: keep it under load, and give it back when idle."""

import asyncio
import ctypes
import gc
from collections.abc import Callable

YOUNG_OBJECTS = 20_000  # at the default of 700, the collector mostly walks requests that are still in flight
QUIET_SECONDS = 10
_MALLOPT = {
    -8: 1,  # M_ARENA_MAX: the heaps that threads get are never trimmed, and our threads mostly wait
    -3: 32 * 2**20,  # M_MMAP_THRESHOLD and
    -1: 128 * 2**20,  # M_TRIM_THRESHOLD: else a large body costs more in page faults than in parsing
}


def tune_allocator() -> None:
    """For glibc. It must come before the first thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, value in _MALLOPT.items():
            mallopt(parameter, value)


async def give_back_when_quiet(activity: Callable[[], int | None]) -> None:
    """`activity` is None while requests are in flight, and else a number that changes with each request.

    Without this, the process stays as large as its largest burst made it.
    """
    gc.freeze()  # what has been imported need not be walked at each collection
    gc.set_threshold(YOUNG_OBJECTS)
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
    before = tidied = None
    while True:
        await asyncio.sleep(QUIET_SECONDS)
        now = activity()
        if now is not None and now == before != tidied:
            tidied = now
            gc.collect()
            if malloc_trim:
                malloc_trim(0)
        before = now
