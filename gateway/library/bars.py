"""Shows the store's progress on stderr: bars on a terminal, a few plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from gateway.core.model import OnProgress, Progress


@contextmanager
def progress_bars() -> Iterator[OnProgress]:
    bars: dict[str, tqdm[NoReturn]] = {}
    stages: dict[str, int] = {}

    def draw(step: Progress) -> None:
        if step.label not in bars:
            bars[step.label] = tqdm(
                desc=_printable(step.label),
                total=step.total,
                unit=step.unit,
                unit_scale=step.unit == "B",
                dynamic_ncols=True,
            )
        bar = bars[step.label]
        bar.update(step.done - bar.n)
        if step.done >= step.total:
            bars.pop(step.label).close()

    def write(step: Progress) -> None:
        percent = 100 * step.done // step.total if step.total else 100
        stage = percent // (25 if step.unit == "B" else 5)  # a build takes minutes
        if stages.get(step.label) != stage:
            stages[step.label] = stage
            size = tqdm.format_sizeof(step.total, "B") if step.unit == "B" else f"{step.total} {step.unit}s"
            print(f"{_printable(step.label)}: {percent}% of {size}", file=sys.stderr, flush=True)

    try:
        yield draw if sys.stderr.isatty() else write
    finally:
        for bar in bars.values():
            bar.close()


def _printable(label: str) -> str:
    """A file name from the hub must not drive the terminal."""
    return "".join(character if character.isprintable() else "?" for character in label)
