"""Counts the containers and values of JSON before it is parsed, so that a costly text is refused cheaply."""

from collections.abc import Iterator

from gateway.core.errors import Code, GatewayError

MAX_VALUES = 1_000_000
MAX_CONTAINERS = 120_000  # each costs ten times what a number does
STEP_BYTES = 128 * 1024
# Once parsed, each takes as much memory as this many bytes of text do.
VALUE_WEIGHT, CONTAINER_WEIGHT = 12, 32
_UNCOUNTED = bytes(set(range(256)) - set(b'"[{,'))


class StructureLimit:
    """Counts the values and containers of JSON texts against their limits. `what` names them in the error."""

    def __init__(self, what: str) -> None:
        self._what, self._containers, self._values = what, 0, 0

    @property
    def weight(self) -> int:
        return self._values * VALUE_WEIGHT + self._containers * CONTAINER_WEIGHT

    def spend(self, marks: bytes) -> None:
        """Takes a step of `punctuation`. Raises `request_too_large`."""
        self._values += len(marks)
        self._containers += len(marks) - marks.count(b",")
        if self._containers > MAX_CONTAINERS or self._values > MAX_VALUES:
            most = f"{MAX_CONTAINERS:,} arrays and objects, or {MAX_VALUES:,} values"
            raise GatewayError(Code.REQUEST_TOO_LARGE, f"{self._what} may hold at most {most}")


def rough_punctuation(raw: bytes) -> Iterator[bytes]:
    """A quicker look than `punctuation`, which also counts what is inside strings."""
    for at in range(0, len(raw), STEP_BYTES):
        yield raw[at : at + STEP_BYTES].translate(None, _UNCOUNTED + b'"')


def punctuation(raw: bytes) -> Iterator[bytes]:
    """The commas and opening brackets outside strings, in steps that each take a bounded time."""
    in_string, escape = False, b""
    for at in range(0, len(raw), STEP_BYTES):
        step = (escape + raw[at : at + STEP_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if step.endswith(b"\\") else b""
        marks = step.replace(b'\\"', b"").translate(None, _UNCOUNTED)
        between_quotes = marks.replace(b'""', b"").split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string ^= len(between_quotes) % 2 == 0
