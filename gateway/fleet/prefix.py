"""Names the prefixes of a prompt, so that a conversation is recognised when it returns."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from gateway.core.model import name_key

KEPT_FIRST = 4
KEPT_LAST = 60
HASHED_BYTES = 8 * 2**20  # a longer part is known by an even sample, or hashing it would hold up streams


class PrefixMark(NamedTuple):
    """The digest and the length of a prompt up to the end of one of its messages."""

    digest: bytes  # of everything up to here; the same in every process
    size: int  # bytes up to here


def marks(parts: Iterable[bytes], owner: str = "") -> tuple[PrefixMark, ...]:
    """One mark after each part. The middle of a long conversation is left out: no turn ends there.

    They differ by `owner`, or where a request goes and how soon it is counted would tell what others sent.
    """
    running = hashlib.sha256(owner.encode(errors="replace"))
    found, size = [], 0
    for part in parts:
        running.update(part if len(part) <= HASHED_BYTES else part[:: len(part) >> 18])
        size += len(part)
        found.append(PrefixMark(running.digest()[:12], size))
    del found[KEPT_FIRST:-KEPT_LAST]
    return tuple(found)


def conversation_of(found: tuple[PrefixMark, ...], model: str = "") -> int:
    """The same in every turn, and in every process."""
    return int.from_bytes(found[0].digest[:8]) ^ zlib.crc32(name_key(model).encode())
