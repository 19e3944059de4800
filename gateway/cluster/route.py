"""Picks the node for a request: rendezvous hashing with a load bound.

Every front ranks the nodes the same way for the same key, so fronts agree without talking, and a node that
comes or goes moves only its own share of the keys. Arrays have one row for each node.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]
Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]

LOAD_BOUND = 1.25  # a full node keeps its conversations until it is this far above the mean
SPILL_AT = 1.5  # requests for each slot, at which one more node loads the model
COLD_QUEUE = 8  # requests that may wait on a node which has their states, and not yet their model
NEARLY = 0.9  # of the longest state, which is as good where the model is loaded


@dataclass(frozen=True, slots=True)
class Candidates:
    """The nodes to choose from for one model, a row for each."""

    seeds: Seeds
    usable: Mask
    slots: Counts  # 0 where the model is not loaded
    load: Counts  # slots in use, and requests waiting


def seed(name: bytes) -> int:
    """The same in every process, which `hash` is not."""
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


def route(conversation: int, model: int, nodes: Candidates) -> int | None:
    """The row of the node to use, or None if none is usable.

    Nodes without the model are ranked by the model's seed, so a burst over many fronts loads it once.
    """
    warm = nodes.usable & (nodes.slots > 0)
    capacity = int(nodes.slots @ warm)
    if not capacity:
        return _first(model, nodes.seeds, nodes.usable)
    mean = int(nodes.load @ warm) / capacity
    if mean >= SPILL_AT:
        spare = _first(model, nodes.seeds, nodes.usable & ~warm)
        # While it loads, it is given no more than it will be able to start at once.
        if spare is not None and nodes.load[spare] < capacity / np.count_nonzero(warm):
            return spare
    # Some node is at or below the mean, so this is never empty.
    within_bound = warm & (nodes.load < nodes.slots * max(1.0, LOAD_BOUND * mean))
    return _first(conversation, nodes.seeds, within_bound)


def to_holder(conversation: int, model: int, nodes: Candidates, held: Mapping[int, int]) -> int | None:
    """Of the rows that hold so many tokens of the conversation on disk, the best that is not overloaded."""
    warm = nodes.usable & (nodes.slots > 0)
    mean = int(nodes.load @ warm) / (int(nodes.slots @ warm) or 1)
    tokens = np.zeros_like(nodes.slots)
    tokens[list(held)] = list(held.values())
    bound = np.where(warm, nodes.slots * max(1.0, LOAD_BOUND * mean), COLD_QUEUE)
    tokens *= nodes.usable & (nodes.load < bound)
    best = (tokens > 0) & (tokens >= NEARLY * tokens.max())
    if not (best & warm).any():
        return _first(model, nodes.seeds, best)
    return _first(conversation, nodes.seeds, best & warm) if mean < SPILL_AT else None


def _first(key: int, seeds: Seeds, among: Mask) -> int | None:
    rows = among.nonzero()[0]
    if not rows.size:
        return None
    # The two rounds of SplitMix64's finalizer that reach the high bits.
    scores = seeds[rows] ^ key
    scores = (scores ^ (scores >> 30)) * 0xBF58476D1CE4E5B9
    scores = (scores ^ (scores >> 27)) * 0x94D049BB133111EB
    return int(rows[scores.argmax()])
