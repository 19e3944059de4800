"""A snapshot of the fleet. `/status`, the metrics, the console and fronts all read this."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from gateway.core.model import Card, Kind


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"
    BACKING_OFF = "backing_off"


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    id: str
    state: State
    slots: int = 0
    busy: int = 0
    pid: int | None = None
    memory: dict[str, int] = field(default_factory=dict)  # bytes, by device
    restarts: int = 0
    holders: dict[str, int] = field(default_factory=dict)  # busy slots, by key
    spilled: str | None = None  # what runs on the CPU because the GPUs have no room for it
    all_on_gpu: bool = False
    threads: int | None = None  # None where llama.cpp chooses


@dataclass(frozen=True, slots=True)
class BackendLog:
    replica: str
    pid: int | None
    running: bool  # or else it is the replica's last process that failed
    lines: list[str]


@dataclass(frozen=True, slots=True)
class LoadProgress:
    """How far a model is: in bytes of a download, or in seconds against its last load's (else 0)."""

    stage: Literal["download", "load"]
    label: str  # what is being fetched or converted
    done: float
    total: float


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """A build of llama.cpp that is in use."""

    name: str
    kernels: tuple[str, ...] = ()  # the CPU's vector instructions that it uses
    advice: str | None = None  # what of this machine it leaves unused, and the command that cures that


@dataclass(frozen=True, slots=True)
class Speeds:
    """Tokens a second of a model's recent requests. None until one was long enough to time."""

    reading: float | None = None
    writing: float | None = None


@dataclass(frozen=True, slots=True)
class ModelStatus:
    name: str
    aliases: tuple[str, ...] = ()
    kind: Kind | None = None  # unknown until the file is here, or for `urls:` without `kind`
    loaded: bool = False
    context: int | None = None
    slots: int = 0
    busy: int = 0
    queued: int = 0
    replicas: tuple[ReplicaStatus, ...] = ()
    expires_in: float | None = None  # seconds until an idle model is unloaded; None for never
    error: str | None = None  # why it does not load
    progress: LoadProgress | None = None
    card: Card | None = None  # without its chat template
    vision: bool = False
    thinking: bool = False  # its template knows of reasoning
    tools: bool = True  # its template takes them
    pinned: bool = False
    base: str | None = None  # of a variant, which has that model's slots and no replicas of its own
    fallback: tuple[str, ...] = ()
    spill_after: float | None = None
    api: str = "llama.cpp"  # that its backends speak
    engine: str | None = None  # the name of one of the fleet's `engines`
    speculation: str | None = None  # as `--spec-type` names it
    speeds: Speeds = Speeds()
    cache_note: str | None = None  # why its conversations are read again
    changing: bool = False  # a new engine, flag or file is being tried
    change_error: str | None = None  # why the last change was refused, so that the model runs as before


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    name: str
    description: str
    total: int
    usable: int
    reserved: int


@dataclass(frozen=True, slots=True)
class NodeStatus:
    url: str
    state: State
    busy: int = 0


@dataclass(frozen=True, slots=True)
class FleetStatus:
    role: str
    ready: bool
    models: tuple[ModelStatus, ...] = ()
    devices: tuple[DeviceStatus, ...] = ()
    nodes: tuple[NodeStatus, ...] = ()
    engines: tuple[EngineStatus, ...] = ()
    saved: str = ""  # the prompt cache's conversations, for fronts
