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


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
