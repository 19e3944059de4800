"""Text for a terminal."""

from collections.abc import Sequence

import orjson


def printable(text: str) -> str:
    """It may quote a client, who must not write control characters to this terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [heads, *(["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""


def indented_json(value: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
