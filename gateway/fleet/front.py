"""A front's fleet: its backends are nodes."""

from typing import Any

Front: Any = None
