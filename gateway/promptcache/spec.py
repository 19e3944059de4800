"""What a backend's saved states depend on, and the flags that hand its slots to the gateway."""

import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

from gateway.config import flags
from gateway.library.models.header import identify
from gateway.placement.command import Launch
from gateway.placement.tuning import NGRAMS, SINCE_V1
from gateway.promptcache import memory

SAVE_PATH = "--slot-save-path"
CACHE_RAM = ("-cram", "--cache-ram")
_ADAPTERS = ("--lora", "--lora-scaled")
_CELL_BYTES = 64  # beside a token's keys and values
_REMEMBERING = re.compile(r"ngram-(?!simple)[\w-]+")  # kinds of speculation that learn from every request


class StateSpec(NamedTuple):
    """What a backend's saved states depend on, how large they are, and whether any can be kept."""

    identity: str  # a state is used only under the same
    bytes_per_token: int  # at most, until a state has been measured
    memory: float  # the bytes that `args` let one state take in memory
    adapters: bool
    has_checkpoints: bool  # its state cannot be cut back freely, so the server keeps copies along the way
    obstacle: str | None  # why no state can be kept

    def namespace(self, owner: str) -> str:
        """What the states of this owner are filed under. Those on disk keep it, so it must never change."""
        return hashlib.sha256(f"{self.identity}:{owner}".encode(errors="replace")).hexdigest()[:32]


def spec_of(launch: Launch, folder: Path) -> StateSpec:
    """Blocks. The context and the devices are left out, since they may differ from one load to the next."""
    args, build, shape = launch.args, launch.build, launch.model.shape
    named = [folder / name for arg in args for name in {arg, *re.split("[,:]", arg)} if name]
    files = [launch.model.path, *sorted(path for path in named if _is_file(path))]
    programs = [path.stat() for path in (build.engine.server, build.engine.library) if path]
    facts = (
        [identify(path) for path in (*files, launch.projector) if path],
        [build.engine.identity, *((each.st_size, each.st_mtime_ns) for each in programs)],
        args,
        build.env,
        1 if launch.shared_kv else launch.slots,  # the number of caches, which a state records
        0 < shape.short_context < launch.n_ctx,
        *["mtp"] * launch.mtp,
    )
    mebibytes = flags.number(args, CACHE_RAM)
    return StateSpec(
        hashlib.sha256(repr(facts).encode()).hexdigest(),
        launch.model.card.kv_bytes_per_token * (2 if "f32" in args else 1) + _CELL_BYTES,
        0 if not memory.AVAILABLE else math.inf if mebibytes is None else mebibytes << 20,
        flags.has(args, _ADAPTERS),
        bool(shape.window or shape.recurrent),
        _obstacle(args),
    )


def has_draft(launch: Launch) -> bool:
    kinds = flags.value(launch.args, ["--spec-type"]) or ""
    return launch.mtp or flags.has(launch.args, flags.DRAFT + flags.HUB_DRAFT) or "draft" in kinds


def reuses_inputs(launch: Launch) -> bool:
    """Whether an embedder or a reranker goes on from its last input, as causal ones do on 9222."""
    return bool(launch.model.card.kv_bytes_per_token) and SINCE_V1 not in launch.build.flags


def loses_nothing(launch: Launch) -> bool:
    """Whether files in memory keep all that the server's own cache would, on any build."""
    shape, special = launch.model.shape, (*flags.PROJECTOR, *_ADAPTERS, *CACHE_RAM)
    plain = not (shape.window or shape.recurrent or launch.projector or has_draft(launch))
    return memory.AVAILABLE and plain and not (flags.has(launch.args, special) or _obstacle(launch.args))


def forgetful(args: tuple[str, ...]) -> tuple[str, ...]:
    """The same flags, with speculation that carries nothing from one request to the next."""
    words: list[str] = []
    for before, arg in zip(("", *args), args, strict=False):
        if flags.name_of(arg) == "--spec-default":
            words += ["--spec-type", NGRAMS]
        else:
            words.append(_REMEMBERING.sub(NGRAMS, arg) if flags.name_of(before) == "--spec-type" else arg)
    return tuple(words)


def _obstacle(args: tuple[str, ...]) -> str | None:
    if flags.has(args, [SAVE_PATH]):
        return f"its `args` have a {SAVE_PATH} of their own"
    return "a shifted state is not that of its tokens" if flags.has(args, ["--context-shift"]) else None


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # such as a whole template, which is too long for a name
        return False
