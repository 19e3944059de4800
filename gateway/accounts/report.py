"""Usage as people ask for it: since when, and as CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from datetime import date

from gateway.accounts.store import Row, day_at
from gateway.config.units import parse_duration
from gateway.core.types import Json

# Where a spreadsheet starts a formula: at a cell's start, or after what another locale takes for a separator.
_FORMULA = re.compile(r"(?:^|(?<=[;,\s]))(?=[\"]*[-=+@])")


def first_day(since: str | None, now: float) -> str:
    """Raises ValueError unless it is a date, or a duration back from now."""
    since = (since or date.min.isoformat()).strip()
    try:
        if re.search("[a-zA-Z]$", since) and not since.startswith("-"):
            return day_at(max(now - parse_duration(since), 0))
        return date.fromisoformat(since).isoformat()
    except ValueError:
        raise ValueError("write a duration like 7d, or a date like 2030-01-31") from None


def listed(rows: Iterable[Row]) -> list[Json]:
    return [row._asdict() for row in sorted(rows, key=lambda row: (row.day, row.key, row.model))]


def as_csv(usage: Iterable[Json]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Row._fields)
    writer.writerows([_inert(str(row[name])) for name in Row._fields] for row in usage)
    return text.getvalue()


def _inert(cell: str) -> str:
    """Some spreadsheets take the full-width signs too."""
    plain = unicodedata.normalize("NFKC", cell)
    return _FORMULA.sub("'", plain) if _FORMULA.search(plain) else cell
