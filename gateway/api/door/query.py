"""The values in a query string."""

import re

from gateway.api.door.call import Call
from gateway.core.errors import invalid


def whole_number(call: Call, name: str, default: int) -> int:
    given = call.request.query.get(name) or str(default)
    if not re.fullmatch(r"[0-9]{1,9}", given):
        raise invalid(f"`{name}` must be a whole number", name)
    return int(given)
