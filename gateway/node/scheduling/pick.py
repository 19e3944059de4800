"""Picks the replica for a request."""

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    has_room: bool
    load: float  # share of its slots in use
    saving: float  # seconds of prompt processing that its cache would save
    wait: float  # seconds until it is expected to have room
    last_used: float


def pick(candidates: Sequence[Candidate], waited: float) -> int | None:
    """The index of the replica to use now, or None to wait.

    A request waits for its cache only while that is cheaper than rebuilding it elsewhere. The wait so far
    counts, so a wrong estimate costs at most what the cache would have saved.
    """
    free = [at for at, candidate in enumerate(candidates) if candidate.has_room]
    if not free:
        return None
    best = min(free, key=lambda at: (-candidates[at].saving, candidates[at].load, candidates[at].last_used))
    for full in candidates:
        if not full.has_room and full.saving - candidates[best].saving > max(full.wait, waited):
            return None
    return best
