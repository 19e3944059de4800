"""Prefix hashes, which tell how far two prompts agree without their text or their tokens.

This only chooses a state. llama-server compares the tokens, so a wrong guess costs time and never an answer.
"""

import zlib
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

BLOCK_BYTES, TEXT_BLOCK_BYTES = 1024, 512  # of a chat and of a raw prompt. Saved states depend on them
BYTES_PER_TOKEN = 4  # until a backend has counted


class PrefixHashes(NamedTuple):
    """Running checksums of a prompt, with its size so far, after each block and at the end of each part."""

    sums: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.sizes[-1] if self.sizes else 0

    def shared(self, other: "PrefixHashes") -> int:
        """The bytes with which both begin."""
        ours, theirs = self.sums, other.sums
        blocks = bisect_left(range(min(len(ours), len(theirs))), True, key=lambda at: ours[at] != theirs[at])
        size, running = (self.sizes[blocks - 1], ours[blocks - 1]) if blocks else (0, 0)
        for short, long in ((self, other), (other, self)):
            if not isinstance(long, TextPrefixHashes) or len(short.sums) != blocks + 1:
                continue
            if zlib.crc32(long.text[size : short.size], running) == short.sums[-1]:
                return short.size
        return size

    def extends(self, other: "PrefixHashes") -> bool:
        return 0 < other.size == other.shared(self)


class TextPrefixHashes(PrefixHashes):
    """A raw prompt's checksums with its bytes, since the prompt that it extends may end within a block."""

    text: bytes

    @classmethod
    def of(cls, text: bytes) -> "TextPrefixHashes":
        hashes = cls(*prefix_hashes([text], TEXT_BLOCK_BYTES))
        hashes.text = text
        return hashes


def prefix_hashes(parts: Iterable[bytes], step: int = BLOCK_BYTES) -> PrefixHashes:
    sums, sizes, running, size = [], [], 0, 0
    for part in parts:
        for at in range(0, len(part), step):
            block = part[at : at + step]
            running, size = zlib.crc32(block, running), size + len(block)
            sums.append(running)
            sizes.append(size)
    return PrefixHashes(tuple(sums), tuple(sizes))


class SlotContent(NamedTuple):
    """The prompt and the answer that a slot holds, as hashes and counts of tokens."""

    hashes: PrefixHashes = PrefixHashes()
    prompt: int = 0  # tokens
    tokens: int = 0  # with the answer's

    def reusable(self, hashes: PrefixHashes) -> int:
        """About how many of its tokens a prompt begins with. A next turn is taken to repeat the answer."""
        shared, size = self.hashes.shared(hashes), self.hashes.size
        return self.tokens if 0 < shared == size else self.prompt * shared // (size or 1)
