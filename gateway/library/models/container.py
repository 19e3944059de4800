"""Parses the keys and the tensor table of one GGUF file, in bounded time and memory."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gateway.library.failure import unavailable
from gateway.library.models.ggml import BLOCKS

MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 4096
MAX_TENSORS = 65_536
MAX_STRINGS = 4_000_000  # in all arrays together

_CHUNK = 1 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = "BbHhIif?  Qqd"  # struct's code for each value type
_LENGTH = struct.Struct("<Q")
_MAX_LAYERS = 1024  # longer arrays of numbers are per token, and nothing reads them


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings, left undecoded because a vocabulary is large."""

    count: int
    raw: bytearray

    def __contains__(self, text: str) -> bool:
        encoded = text.encode()
        return _LENGTH.pack(len(encoded)) + encoded in self.raw


Value = int | float | str | Strings | tuple[int | float, ...] | None


@dataclass(frozen=True, slots=True)
class Container:
    """The metadata and the tensor table of a GGUF file."""

    keys: dict[str, Value]
    tensors: dict[str, int]  # name -> number of weights
    file_bytes: int
    sizes: dict[str, int]  # name -> bytes


class _Malformed(Exception):
    """The message completes "the file ..."."""


def read_container(path: Path) -> Container:
    try:
        # Opening a FIFO would block for good.
        if not path.is_file():
            raise unavailable(f"{path} is not a file. Name a GGUF file, or a repository as hf:owner/repo.")
        with path.open("rb") as stream:
            return _HeaderParser(stream, os.fstat(stream.fileno()).st_size).container()
    except OSError as error:
        raise unavailable(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from error
    except _Malformed as error:
        raise unavailable(f"{path} {error}. Download or convert the model again.") from error


def read_past_header(stream: BinaryIO, size: int) -> None:
    """Reads the start of a file of `size` bytes: little more than its header, or up to a fault in that."""
    with suppress(_Malformed):
        _HeaderParser(stream, size).container()


class CopyingStream(io.BytesIO):
    """Takes chunks only as they are read, and writes each to `copy`."""

    def __init__(self, chunks: Iterator[bytes], copy: BinaryIO) -> None:
        super().__init__()
        self._chunks, self._copy, self._unread = chunks, copy, bytearray()

    def read(self, size: int | None = 0, /) -> bytes:
        while len(self._unread) < (size or 0) and (chunk := next(self._chunks, b"")):
            self._copy.write(chunk)
            self._unread += chunk
        taken, self._unread = self._unread[:size], self._unread[size:]
        return bytes(taken)


class _HeaderParser:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self._buffer = bytearray()
        self._at = 0
        self._strings_seen = 0

    def container(self) -> Container:
        if self._size < 4 or self._take(4) != b"GGUF":
            raise _Malformed("is not a GGUF file")
        version, n_tensors, n_keys = self._unpack("IQQ")
        if version not in (2, 3):
            raise _Malformed(f"is GGUF version {version}, and llama.cpp reads little-endian 2 and 3")
        if n_keys > MAX_KEYS or n_tensors > MAX_TENSORS:
            raise _Malformed(f"claims more than {MAX_KEYS:,} keys or {MAX_TENSORS:,} tensors")
        keys = {self._string(): self._value() for _ in range(n_keys)}
        table = [self._tensor() for _ in range(n_tensors)]

        alignment = keys.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise _Malformed("has an invalid general.alignment")
        data_start = self._at + -self._at % alignment
        needed = max((data_start + offset + size for _, _, offset, size in table), default=0)
        if needed > self._size:
            raise _Malformed(f"is truncated: it has {self._size:,} bytes, and its tensors need {needed:,}")
        weights, sizes = {row[0]: row[1] for row in table}, {row[0]: row[3] for row in table}
        return Container(keys, weights, self._size, sizes)

    def _tensor(self) -> tuple[str, int, int, int]:
        """A tensor's name, its number of weights, and the offset and size of its data."""
        name = self._string()
        (rank,) = self._unpack("I")
        if rank > 4:
            raise _Malformed(f"has a tensor with {rank} dimensions")
        *shape, tensor_type, offset = self._unpack(f"{rank}QIQ")
        weights = math.prod(shape)
        # A newer llama.cpp may know types that this table does not; none takes under a bit per weight.
        block, block_bytes = BLOCKS.get(tensor_type, (8, 1))
        return name, weights, offset, weights * block_bytes // block

    def _value(self) -> Value:
        (value_type,) = self._unpack("I")
        if value_type == _STRING:
            return self._string()
        if value_type != _ARRAY:
            return self._unpack(_scalar(value_type))[0]
        item_type, count = self._unpack("IQ")
        if item_type == _STRING:
            return self._strings(count)
        code = _scalar(item_type)
        raw = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", raw) if count <= _MAX_LAYERS else None

    def _strings(self, count: int) -> Strings:
        self._strings_seen += count
        if self._strings_seen > MAX_STRINGS:
            raise _Malformed(f"claims more than {MAX_STRINGS:,} strings in its header")
        # The hot loop: a vocabulary and its merges are some 300,000 strings.
        at, buffer, length_at, loaded = self._at, self._buffer, _LENGTH.unpack_from, 0
        for _ in range(count):
            if at > loaded:
                self._load(at + 8)
                loaded = len(buffer) - 8
            at += 8 + length_at(buffer, at)[0]
        return Strings(count, self._take(at - self._at))

    def _string(self) -> str:
        return self._take(self._unpack("Q")[0]).decode(errors="replace")

    def _unpack(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, count: int) -> bytearray:
        start, self._at = self._at, self._at + count
        self._load(self._at)
        return self._buffer[start : self._at]

    def _load(self, end: int) -> None:
        if end <= len(self._buffer):
            return
        if end > MAX_HEADER_BYTES:
            raise _Malformed(f"claims a header of more than {MAX_HEADER_BYTES >> 20} MiB")
        self._buffer += self._stream.read(max(_CHUNK, end - len(self._buffer)))
        if end > len(self._buffer):
            raise _Malformed("is truncated: it ends inside its header")


def _scalar(value_type: int) -> str:
    code = _SCALARS[value_type : value_type + 1].strip()
    if not code:
        raise _Malformed(f"has a value of the unusable type {value_type}")
    return code
