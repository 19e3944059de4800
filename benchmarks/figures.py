"""What a section hands back: figures held against targets, and tables of the measurements behind them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

ABOUT_TEN = 12  # what "ten times the input costs about ten times as much" allows


@dataclass(frozen=True, slots=True)
class Scale:
    """Shrinks the counts and sizes of a run, to try the harness quickly."""

    factor: float

    def __call__(self, full: int, least: int = 1) -> int:
        return max(round(full * self.factor), least)


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    unit: str
    bound: Literal["at most", "at least"]
    target: float

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.bound == "at most" else self.value >= self.target


@dataclass(frozen=True, slots=True)
class Result:
    figures: list[Figure]
    tables: list[str]


def number(value: float, unit: str = "") -> str:
    """Three significant digits, and never an exponent."""
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}{unit if unit in ('', 'x', '%') else ' ' + unit}"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    cells = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def against_targets(figures: Iterable[Figure]) -> str:
    rows = [
        (
            each.name,
            number(each.value, each.unit),
            f"{each.bound} {each.target:g}{'' if each.unit in ('x', '%') else ' '}{each.unit}",
            "met" if each.met else "**missed**",
        )
        for each in figures
    ]
    return table(("Figure", "Measured", "Target", "Verdict"), rows)
