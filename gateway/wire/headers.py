"""Users' text in a response header."""

from collections.abc import Sequence
from urllib.parse import quote

MAX_LIST = 1024  # short enough for any proxy


def header_list(items: Sequence[str]) -> str:
    """Percent-encoded and separated by commas. `...` stands for those that do not fit."""
    text = ", ".join(quote(item[: MAX_LIST + 1], safe="/#$~") for item in items[:MAX_LIST])
    return text if len(text) <= MAX_LIST else ", ".join([*text[:MAX_LIST].split(", ")[:-1], "..."])
