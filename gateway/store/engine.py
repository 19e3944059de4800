"""Describes a llama-server on this machine, and says so when it leaves a GPU idle."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import structlog

from gateway.core.model import Engine
from gateway.store.failure import unavailable
from gateway.store.gpu import Gpu, lists_a_gpu

_PROBE_SECONDS = 60


def locate(binary: Path) -> Engine:
    """A bare name is looked up on PATH."""
    found = shutil.which(binary.expanduser())
    if found is None:
        problem = "is not on PATH" if str(binary) == binary.name else "is not an executable file"
        raise unavailable(
            f"{binary} {problem}. Set `llama_server:` to the path of a llama-server binary, "
            "or leave the key out to have one installed."
        )
    server = Path(found).absolute()
    library = _library_of(server.resolve())
    # The code is mostly in the library, so a rebuild may leave the server's own file as it was.
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in (server, library) if p]
    return Engine(server, library, hashlib.sha256(repr(files).encode()).hexdigest()[:16])


def _library_of(server: Path) -> Path | None:
    for folder in (server.parent, server.parent.parent / "lib", server.parent.parent / "lib64"):
        for pattern in ("libllama.so", "libllama.dylib", "libllama.so.*", "libllama.*.dylib"):
            if matches := sorted(path for path in folder.glob(pattern) if path.is_file()):
                return matches[0]
    return None


async def warn_if_gpu_unused(engine: Engine, gpus: Collection[Gpu], seen: Path) -> None:
    """The variant's name does not tell: a CPU build may include Vulkan, and any build may lack a driver.

    `seen` remembers a good answer. A bad one is asked again, so the warning ends when the driver is there.
    """
    if not gpus or seen.exists():
        return
    if lists_a_gpu(await _list_devices(engine.server)):
        with suppress(OSError):  # a read-only cache only costs the next start a probe
            seen.parent.mkdir(parents=True, exist_ok=True)
            seen.touch()
        return
    structlog.get_logger().warning(
        "a GPU goes unused: this llama-server lists no device, so models run on the CPU",
        gpus=sorted(map(str, gpus)),
        server=str(engine.server),
        fix="install the GPU's Vulkan or CUDA driver, or set `llama_server:` to a build for this GPU",
    )


async def _list_devices(server: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    try:
        probe = await asyncio.create_subprocess_exec(
            server, "--list-devices", stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=environment
        )
    except OSError as error:
        raise unavailable(f"Cannot run {server}: {error.strerror}. Name a build for this machine.") from error
    try:
        listing, _ = await asyncio.wait_for(probe.communicate(), _PROBE_SECONDS)
    except TimeoutError:
        return ""
    finally:
        with suppress(ProcessLookupError):
            probe.kill()
    return listing.decode(errors="replace")
