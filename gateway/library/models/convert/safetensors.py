"""Reads safetensors files one tensor at a time. The usual library needs torch for BF16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gateway.library.models.convert.recipe import Floats, require

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    def load(self) -> Floats:
        stored = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}.get(self.dtype)
        require(stored, f"its tensor {self.name} is stored as {self.dtype}")
        values = np.fromfile(self.file, stored, math.prod(self.shape), offset=self.offset).reshape(self.shape)
        if self.dtype == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


def tensors_in(file: Path) -> list[Tensor]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        require(0 < length <= _MAX_HEADER_BYTES, f"its {file.name} is not a safetensors file")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    start = 8 + length
    end = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    require(end <= file.stat().st_size, f"its {file.name} is cut short")
    return [
        Tensor(name, entry["dtype"], tuple(entry["shape"]), file, start + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
