"""The one kind of error that the store raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway.core.errors import Code, GatewayError


def unavailable(message: str) -> GatewayError:
    return GatewayError(Code.MODEL_UNAVAILABLE, message)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unavailable(
            f"Cannot write to {folder}: {error.strerror or error}. "
            "Make it writable and free some space, or point XDG_CACHE_HOME at another folder."
        ) from error
