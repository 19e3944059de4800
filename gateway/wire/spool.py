"""A queue of bytes that packs what it holds. Events repeat themselves, so they shrink about 25 times."""

import zlib
from collections import deque
from collections.abc import Callable

BLOCK = 32 * 1024


class Spool:
    __slots__ = ("_open", "_packed", "on_block", "size")

    def __init__(self) -> None:
        self._packed: deque[bytes] = deque()
        self._open = bytearray()
        self.size = 0
        self.on_block: Callable[[bytes], None] | None = None  # is shown each as it is packed

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._open += data
        if len(self._open) >= BLOCK:
            block = bytes(self._open)
            self._packed.append(zlib.compress(block, 1))
            self._open.clear()
            if self.on_block:
                self.on_block(block)

    def take(self) -> bytes:
        """Removes the oldest block. Blocks end where an added piece ended."""
        if self._packed:
            block = zlib.decompress(self._packed.popleft())
        else:
            block = bytes(self._open)
            self._open.clear()
        self.size -= len(block)
        return block

    def tail(self, size: int) -> bytes:
        """At most so many of the last bytes."""
        return bytes(self._open[-size:])

    def blocks(self) -> list[bytes]:
        return [*map(zlib.decompress, self._packed), bytes(self._open)]
