"""Reads what matters out of llama-server's log."""

import re
import signal
from collections import Counter
from collections.abc import Iterable

_TELLING = re.compile(
    r"error|fail|invalid|unknown|unable|cannot|not (found|supported)|out of memory|assert", re.IGNORECASE
)
_STAMP = re.compile(r"^[\d.]+ [A-Z] ")
_BUFFER = re.compile(r"(\S+) +(\w+) buffer size = +([\d.]+) MiB")


def telling_lines(log: Iterable[str], most: int = 6) -> list[str]:
    """The lines that say why a load failed, or failing that the last ones."""
    lines = list(dict.fromkeys(_STAMP.sub("", line).strip()[:300] for line in log if line.strip()))
    return [line for line in lines if _TELLING.search(line)][-most:] or lines[-most:]


def buffers(log: Iterable[str]) -> Counter[str]:
    """Bytes allocated on each device. A dry run logs the same buffers first, so the last figure counts."""
    latest = {(found[1], found[2]): float(found[3]) for line in log if (found := _BUFFER.search(line))}
    total: Counter[str] = Counter()
    for (device, _), mebibytes in latest.items():
        total[device] += int(mebibytes * 2**20)
    return total


def describe_exit(status: int, was_up: bool = False) -> str:
    """A server that is up handles SIGTERM and SIGINT, and a wrapper script turns signal N into 128 + N."""
    if status == 0 and was_up:
        return "was told to stop by another program (SIGTERM or SIGINT, as from a plain `kill`)"
    number = -status if status < 0 else status - 128
    if number not in signal.valid_signals():
        return f"exited with status {status}"
    ended = f"was ended by signal {number} ({signal.strsignal(number)})"
    return ended if status < 0 else f"{ended}, to judge by its exit status of {status}"
