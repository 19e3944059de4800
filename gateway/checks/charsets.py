"""Sets of code points, as sorted tuples of disjoint inclusive ranges."""

from collections.abc import Iterable
from functools import lru_cache

import regress

Charset = tuple[tuple[int, int], ...]

LAST = 0x10FFFF


def union(ranges: Iterable[tuple[int, int]]) -> Charset:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def of(characters: str) -> Charset:
    return union((ord(character), ord(character)) for character in characters)


def complement(charset: Charset) -> Charset:
    starts = [0, *(high + 1 for _, high in charset)]
    ends = [*(low - 1 for low, _ in charset), LAST]
    return tuple((start, end) for start, end in zip(starts, ends, strict=True) if start <= end)


def minus(charset: Charset, other: Charset) -> Charset:
    return complement(union(complement(charset) + other))


def intersect(charset: Charset, other: Charset) -> Charset:
    return tuple((max(a, c), min(b, d)) for a, b in charset for c, d in other if a <= d and c <= b)


def contains(charset: Charset, code: int) -> bool:
    return any(low <= code <= high for low, high in charset)


@lru_cache(maxsize=64)
def unicode_property(name: str) -> Charset:
    """The members of `\\p{name}` in the planes that hold scripts and symbols."""
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x32400)]))
    encoded = text.encode()
    matches = regress.Regex(rf"\p{{{name}}}+", "u").find_iter(text) or ()
    runs = (encoded[match.range()].decode() for match in matches)
    return union((ord(run[0]), ord(run[-1])) for run in runs)


EVERYTHING: Charset = ((0, LAST),)
SURROGATES: Charset = ((0xD800, 0xDFFF),)
DIGIT: Charset = ((0x30, 0x39),)
WORD = union([*DIGIT, (0x41, 0x5A), (0x61, 0x7A), *of("_")])
SPACE = union([(0x09, 0x0D), (0x2000, 0x200A), *of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")])
DOT = complement(of("\n\r\u2028\u2029"))
