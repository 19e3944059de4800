"""Reads what matters out of llama-server's log."""

import re
import signal
from collections import Counter
from collections.abc import Iterable

_TELLING = re.compile(
    r"error|fail|invalid|unknown|unable|cannot|not (found|supported)|out of memory|assert", re.IGNORECASE
)
_STAMP = re.compile(r"^[\d.]+ [A-Z] ")
_LOAD = re.compile(r"loading model tensors|CLIP using")
_NO_MEMORY = re.compile(r"out ?of ?(device ?)?memory|(failed|unable) to allocate", re.IGNORECASE)
_BUFFER = re.compile(r"(\S+) +(\w+) buffer size = +([\d.]+) MiB")


def telling_lines(log: Iterable[str], most: int = 6) -> list[str]:
    """The lines that say why a load failed, or failing that the last ones."""
    lines = list(dict.fromkeys(_STAMP.sub("", line).strip()[:300] for line in log if line.strip()))
    return [line for line in lines if _TELLING.search(line)][-most:] or lines[-most:]


def buffers(log: Iterable[str]) -> Counter[str]:
    """Bytes allocated on each device, by the model, its draft and its projector. Empty if not logged."""
    loads: list[dict[tuple[str, str], float]] = []
    for line in log:
        if _LOAD.search(line):
            loads.append({})
        elif loads and (found := _BUFFER.search(line)):
            key, sizes = (found[1].removesuffix("_Mapped"), found[2]), loads[-1]
            # Weights and caches come in several buffers, and the others are logged again when resized.
            sizes[key] = float(found[3]) + (0 if found[2] in ("compute", "output") else sizes.get(key, 0))
    total: Counter[str] = Counter()
    for sizes in loads:
        dry_run = {size for (_, kind), size in sizes.items() if kind == "model"} == {0}
        for (device, _), mebibytes in () if dry_run else sizes.items():
            total[device] += int(mebibytes * 2**20)
    return total


def ran_out_of_memory(log: Iterable[str]) -> bool:
    return any(map(_NO_MEMORY.search, log))


def describe_exit(status: int, was_up: bool = False) -> str:
    """A server that is up handles SIGTERM and SIGINT, and a wrapper script turns signal N into 128 + N."""
    if status == 0 and was_up:
        return "was told to stop by another program (SIGTERM or SIGINT, as from a plain `kill`)"
    number = -status if status < 0 else status - 128
    if number not in signal.valid_signals():
        return f"exited with status {status}"
    ended = f"was ended by signal {number} ({signal.strsignal(number)})"
    return ended if status < 0 else f"{ended}, to judge by its exit status of {status}"
