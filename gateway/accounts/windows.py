"""The calendar's minutes, hours, days and months, in UTC so that every front agrees on them."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gateway.config.units import Period

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}


class Window(NamedTuple):
    period: Period
    ends: int  # in Unix time


def window_at(period: Period, moment: float) -> Window:
    if period in _SECONDS:
        return Window(period, (int(moment) // _SECONDS[period] + 1) * _SECONDS[period])
    today = datetime.fromtimestamp(moment, UTC)
    later = datetime(today.year, today.month, 1, tzinfo=UTC) + timedelta(days=31)
    return Window(period, int(later.replace(day=1).timestamp()))


def day_at(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()
