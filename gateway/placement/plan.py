"""What placement hands to the scheduler."""

from dataclasses import dataclass, field

from gateway.placement.place import Shares


@dataclass(frozen=True, slots=True)
class Plan:
    """How a model is to be run."""

    name: str
    replicas: int = 1
    keep_alive: float = 300
    preload: bool = False
    # The ways to place one replica. A server that someone else runs has none.
    layouts: tuple[Shares, ...] = ()
    pinned: bool = False
    home: tuple[str, ...] = ()  # the devices on which it is least in the way of others
    unified: frozenset[str] = frozenset()  # the GPUs whose memory is the host's
    headroom: Shares = field(default_factory=dict)  # for the driver, on a GPU where a model could make room
    advice: str = ""  # in case it does not fit
