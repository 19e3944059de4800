"""Calls for the sandbox's tests. A worker has to be able to import them."""

import ctypes
import os
import re
from pathlib import Path

from gateway.core.errors import invalid


def refuse() -> None:
    raise invalid("No.", "field")


def litter(size: int) -> None:
    """Leaves a cycle behind, which only the garbage collector frees."""
    cycle: list[object] = [bytes(size)]
    cycle.append(cycle)


def crash() -> None:
    ctypes.string_at(0)


def chatter() -> str:
    os.write(1, b"noise" * 100_000)
    os.write(2, b"noise" * 100_000)
    return "done"


def spin(pid_file: Path | None = None) -> None:
    """Stays in native code, holding the interpreter's lock."""
    if pid_file:
        pid_file.with_suffix(".part").write_text(str(os.getpid()))
        pid_file.with_suffix(".part").rename(pid_file)
    re.fullmatch("(a+)+", "a" * 100 + "b")
