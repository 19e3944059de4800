"""What the pipeline needs from whoever serves requests: a node's pool, or a front's nodes."""

import asyncio
import difflib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gateway.backend.backend import Backend
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind, OnProgress, name_key
from gateway.core.names import Names
from gateway.core.status import BackendLog, FleetStatus
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.fleet.blame import Fault
from gateway.fleet.demand import Demand
from gateway.promptcache.manager import SlotUse
from gateway.promptcache.slots import Prompt

Allowed = Callable[[str], bool]


@dataclass(slots=True)
class Model:
    """What is known about a model without loading it."""

    name: str
    settings: ModelSettings
    kind: Kind | None = None
    pinned: bool = False
    n_vocab: int | None = None
    identity: str = ""  # of build and vocabulary; empty until known
    library: Path | None = None  # the build's libllama
    # What each replica could do at its latest load, by URL. Our own processes are all alike, and share "".
    replicas: dict[str, Capabilities] = field(default_factory=dict)
    loading: set[asyncio.Task[None]] = field(default_factory=set)  # each adds to `replicas` if it succeeds
    load_began: float = 0
    load_seconds: float = 0  # that the latest load to succeed took
    base: "Model | None" = None  # of a variant, which is only a name and settings
    paused_until: dict[str, float] = field(default_factory=dict)  # by URL, as a Retry-After has asked

    @property
    def widest(self) -> Capabilities | None:
        return max(self.replicas.values(), key=lambda each: each.n_ctx, default=None)

    def learn(self, address: str, capabilities: Capabilities) -> None:
        self.replicas[address] = capabilities
        if self.settings.urls:  # for our own processes, the file has said this already
            known = self.replicas.values()
            self.n_vocab = min(filter(None, (each.n_vocab for each in known)), default=None)
            self.identity = f"{self.settings.urls}:{sorted({each.identity for each in known})}"


class Lease(Protocol):
    """A claim on a backend. Release it, however the request ends."""

    backend: Backend
    name: str  # of the replica, or the URL of the node
    paused_for: str = ""  # why its task was cancelled, if that was to pause it
    turn: SlotUse | None = None

    @property
    def fields(self) -> Json:
        """What the backend must be sent with each prompt under this lease."""
        return self.turn.fields if self.turn else {}

    async def take_slot(self, describe: Callable[[], Prompt]) -> None:
        """Before work that reads a prompt. Raises TransportError."""
        return

    def release(self, usage: Usage | None = None) -> None: ...

    def allow_pause(self, allowed: bool) -> None:
        """While it is allowed, the fleet may cancel the current task, and set `paused_for`."""
        return

    def settle(self, prompt: int) -> None:
        """Reports the tokens of its prompt, of which its demand may have had only a bound."""
        return

    def grow(self, generated: int) -> float:
        """Reports the answer's tokens so far. Returns at how many to report again."""
        return math.inf

    async def fault(self, stalled: bool, reached: bool) -> Fault:
        """Reports a stall or a failed connection, and learns what happened to the backend."""


class Fleet(Protocol):
    """Whatever serves models: a node's pool of backends, or a front's nodes."""

    async def start(self, on_progress: OnProgress | None = None) -> None:
        """Returns at once; preloading goes on in the background."""

    def configure(self, settings: Settings) -> None: ...

    def names(self) -> Names:
        """Of all the models that are on offer now."""

    def fallback_of(self, model: str) -> tuple[str, ...]:
        """The models to try when this one cannot take a request."""

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        """The model of this name, or with no name the only allowed one of this kind."""

    async def lease(self, model: str, demand: Demand, ahead: bool = False) -> Lease:
        """Waits for the model and for room. `ahead` is for a request that has waited once already."""

    def up_since(self, model: str) -> float:
        """Since when it has had a backend, or infinity. A wait before that was for a load."""

    def spare_slots(self, model: str) -> int | None:
        """Free slots that nobody waits for. None if it is not up; a node then loads it, evicting nothing."""

    async def unload(self, model: str) -> None: ...

    async def clear_cache(self, model: str | None, key: str | None) -> int:
        """Removes the saved states of this model and key, and counts them. None stands for any."""

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        """Fetches a model's files without loading it."""

    def logs(self, model: str) -> list[BackendLog]:
        """Of its processes on this machine."""

    def status(self) -> FleetStatus: ...

    async def described(self) -> None:
        """Waits until `status` says what can be known of the models without loading them."""

    async def settled(self) -> dict[str, str]:
        """Waits a while for new requests to get what was last configured. Returns why not, by model."""

    async def close(self) -> None: ...


def fallbacks(fleet: Fleet, name: str, seen: set[str] | None = None) -> Iterator[str]:
    """Each fallback is followed by its own. Nodes that disagree may make a cycle."""
    seen = seen or {name}
    for each in fleet.fallback_of(name):
        if each not in seen:
            seen.add(each)
            yield each
            yield from fallbacks(fleet, each, seen)


def not_found(name: str, known: Iterable[str]) -> GatewayError:
    by_key = {name_key(label): label for label in known}
    near = difflib.get_close_matches(name_key(name[:200]), by_key, n=1, cutoff=0)
    advice = f"the nearest is '{by_key[near[0]]}'" if near else "no model is on offer"
    return GatewayError(Code.MODEL_NOT_FOUND, f"model '{name[:200]}' not found; {advice}", param="model")


def removed(name: str) -> GatewayError:
    """Worth a retry, since the name may live on as an alias."""
    message = f"model '{name}' was removed or renamed while this request waited"
    return GatewayError(Code.MODEL_UNAVAILABLE, message)


def forbidden(name: str) -> GatewayError:
    return GatewayError(Code.FORBIDDEN, f"this key may not use model '{name}'", param="model")


def only_of_kind(kinds: dict[str, Kind | None], kind: Kind | None) -> str:
    """The model for a request that names none. A route for any kind prefers the chat model."""
    exact = [name for name in kinds if kinds[name] is (kind or Kind.CHAT)]
    fitting = exact or [name for name in kinds if kind is None or kinds[name] is None]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        raise GatewayError(Code.MODEL_NOT_FOUND, f"no {kind or 'such'} model is on offer", param="model")
    choices = ", ".join(sorted(fitting)[:20])
    raise GatewayError(Code.INVALID_REQUEST, f"`model` is required; choose from {choices}", param="model")


def check_kind(name: str, kind: Kind | None, needed: Kind | None) -> None:
    if needed and kind and kind is not needed:
        message = f"model '{name}' is for {kind}, and this route needs a model for {needed}"
        raise GatewayError(Code.INVALID_REQUEST, message, param="model")
