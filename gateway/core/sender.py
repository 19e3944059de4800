"""What is known about a request apart from its body. A front passes it on to its node in headers."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Self

ANONYMOUS = "anonymous"  # the key of callers who have none


class Priority(IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2


def _unescaped(text: str) -> str:
    return text.encode(errors="replace").decode("unicode_escape")


class Sender(NamedTuple):
    """Who sent a request, and the priority and seed that go with it."""

    key: str  # the name of its API key, under which it queues
    seed: int  # for want of the request's or the model's; the same in every attempt, so that replays agree
    keep_alive: float | None = None
    priority: Priority = Priority.NORMAL
    relayed: bool = False  # by a front
    identity: str = ""  # of its key; unlike a name that is a position in a list, it never passes to another
    conversation: int = 0  # as its front knows it, which a node's presets would change
    waited: float = 0  # seconds in a queue that it left for a fallback, and to which it returns

    def as_headers(self) -> dict[str, str]:
        """A key goes by its identity, since fronts may number one that has no name differently."""
        key = (self.identity or self.key).encode("unicode_escape").decode()
        headers = {
            "X-Gateway-Key": key,
            "X-Gateway-Identity": key,
            "X-Gateway-Conversation": str(self.conversation),
            "X-Gateway-Seed": str(self.seed),
            "X-Gateway-Priority": str(self.priority),
        }
        if self.keep_alive is not None:
            headers["X-Gateway-Keep-Alive"] = str(self.keep_alive)
        if self.waited:
            headers["X-Gateway-Waited-Ms"] = str(round(self.waited * 1000))
        return headers

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """Raises ValueError if they are not a front's."""
        keep_alive = headers.get("X-Gateway-Keep-Alive")
        return self._replace(
            key=_unescaped(headers["X-Gateway-Key"]) if "X-Gateway-Key" in headers else self.key,
            identity="front " + headers.get("X-Gateway-Identity", headers.get("X-Gateway-Key", "")),
            conversation=int(headers.get("X-Gateway-Conversation", 0)) % 2**64,
            seed=int(headers.get("X-Gateway-Seed", self.seed)) % 2**31,
            keep_alive=float(keep_alive) if keep_alive else None,
            priority=Priority(int(headers.get("X-Gateway-Priority", self.priority))),
            waited=int(headers.get("X-Gateway-Waited-Ms", 0)) % 2**31 / 1000,
            relayed="X-Gateway-Key" in headers,
        )
