"""What a saved state depends on, and the backends whose states cannot be kept."""

import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

from gateway.config import flags
from gateway.store.header import identify
from gateway.supervisor.command import Launch

SAVE_PATH = "--slot-save-path"
DEFAULT_RAM_MIB = 8192
_RAM = ("-cram", "--cache-ram")
_ADAPTERS = ("--lora", "--lora-scaled")
_CELL_BYTES = 64  # beside a token's keys and values


class Terms(NamedTuple):
    identity: str  # a state is used only under the same
    bytes_per_token: int  # at most, until a state has been measured
    ram: float  # bytes of the server's own cache
    adapters: bool


def obstacle(launch: Launch) -> str | None:
    args = launch.args
    if flags.has(args, [SAVE_PATH]):
        return f"its `args` have a {SAVE_PATH} of their own"
    if flags.has(args, ["--context-shift"]):
        return "a shifted state is not that of its tokens"
    if flags.has(args, flags.DRAFT + flags.HUB_DRAFT) or re.search(
        "draft|mtp", flags.value(args, ["--spec-type"]) or ""
    ):
        return "a saved state lacks that of the draft model"
    return None


def terms_of(launch: Launch, folder: Path) -> Terms:
    """Blocks. The context and the devices are left out, since they may differ from one load to the next."""
    args, build = launch.args, launch.build
    named = [folder / name for arg in args for name in {arg, *re.split("[,:]", arg)} if name]
    files = [launch.model.path, *sorted(path for path in named if _is_file(path))]
    programs = [path.stat() for path in (build.engine.server, build.engine.library) if path]
    facts = (
        [identify(path) for path in files],
        [build.engine.identity, *((each.st_size, each.st_mtime_ns) for each in programs)],
        args,
        build.env,
        1 if launch.shared_kv else launch.slots,  # the number of caches, which a state records
        0 < launch.model.shape.short_context < launch.n_ctx,
    )
    ram = flags.value(args, _RAM) or str(DEFAULT_RAM_MIB if _RAM[1] in build.flags else 0)
    return Terms(
        hashlib.sha256(repr(facts).encode()).hexdigest(),
        launch.model.card.kv_bytes_per_token * (2 if "f32" in args else 1) + _CELL_BYTES,
        int(ram) * 2**20 if ram.isdecimal() else math.inf,
        flags.has(args, _ADAPTERS),
    )


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # such as a whole template, which is too long for a name
        return False
