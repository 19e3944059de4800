"""What an answer asks of the world. Awaiting a command only hands it to whoever drives the machine."""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gateway.checks.checker import Checker
from gateway.core.types import Json
from gateway.fleet.base import Lease
from gateway.request.leasing.channel import Reader
from gateway.request.leasing.retry import Tries
from gateway.request.stages import Prepared

T = TypeVar("T")
Steps = Coroutine["Command[Any]", Any, T]


class Command(Generic[T]):
    def __await__(self) -> Generator["Command[T]", T, T]:
        return (yield self)


@dataclass
class OnBackend(Command[T]):
    """Lease a backend, and drive these steps there. Raises Setback where another backend may help."""

    request: Prepared
    tries: Tries
    steps: Callable[[Lease], Steps[T]]
    metered: bool = True


@dataclass
class Generate(Command[bytes]):
    """Send this body to the leased backend. Its events go to the reader, or else its response returns."""

    path: str
    body: Json
    reader: Reader | None = None


@dataclass
class Ask(Command[Json]):
    """Put a small question to the leased backend, such as a text to tokenize."""

    path: str
    body: Json


@dataclass
class Check(Command[T]):
    """Run a check of a constraint, which may take a child process."""

    call: Callable[[Checker], Awaitable[T]]
