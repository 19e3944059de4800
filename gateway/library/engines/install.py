"""The worker's jobs that install a ready-made engine. Each returns the engine's name."""

import asyncio
import os
import platform
import re
from dataclasses import replace
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import OnProgress
from gateway.library.disk import discard
from gateway.library.engines import probe, releases
from gateway.library.engines.archive import digest, download, obtain, unpack, web
from gateway.library.engines.assets import Machine, candidates
from gateway.library.engines.gpu import Gpu, ask_cuda, detect_gpus
from gateway.library.engines.inventory import Inventory, Receipt
from gateway.library.engines.trial import try_out
from gateway.library.failure import unavailable


def install_release(scratch: Path, report: OnProgress, *, folder: str, tag: str) -> str:
    """Takes the first archive that runs here. A download that fails ends the search, to be tried again."""
    inventory, machine, client, faults = Inventory(Path(folder)), _this_machine(), web(), []
    release = releases.with_binaries(client, tag)
    for archives, for_gpu in candidates(release.urls, machine):
        if not all(map(release.digests.get, archives)):
            raise unavailable(f"{archives[0]} has no published SHA-256, so it was not used.")
        name, key = f"{release.tags[0]}-{_stem(archives[0]).partition('-')[2]}", release.digests[archives[0]]
        known = inventory.made_from(key)
        files = [
            download(client, release.urls[each], scratch / each, release.digests[each], report)
            for each in (() if known else archives)
        ]
        try:
            receipt = Receipt(name, "release", key, release.tags, gpus=tuple(sorted(machine.gpus)))
            if known is None:
                return _install(inventory, files, receipt, for_gpu, scratch, report)
            _try(inventory.folder / known.name / known.server, known.name, for_gpu, scratch)
            inventory.amend(replace(known, tags=tuple({*known.tags, *receipt.tags}), gpus=receipt.gpus))
            return known.name
        except GatewayError as error:
            faults.append(error.message)
    raise unavailable(
        f"llama.cpp {tag} has no archive that runs on this machine. {' '.join(faults)}".rstrip()
    )


def install_archive(scratch: Path, report: OnProgress, *, folder: str, location: str) -> str:
    inventory, file = Inventory(Path(folder)), obtain(location, scratch, report)
    runtime = file.with_name(f"cudart-{file.name}")
    files = [file, runtime] if runtime.is_file() else [file]
    key = "".join(map(digest, files))
    if known := inventory.made_from(key):
        return known.name
    name = _stem(file.name)
    tags = tuple(re.findall(r"^(b\d+|v\d+\.\d+\.\d+)(?:-|$)", name))
    return _install(inventory, files, Receipt(name, "archive", key, tags), False, scratch, report)


def _install(
    inventory: Inventory,
    files: list[Path],
    receipt: Receipt,
    for_gpu: bool,
    scratch: Path,
    report: OnProgress,
) -> str:
    discard(unpacked := scratch / ".unpacked")
    draft = unpack(files[0], unpacked / "engine", report)
    servers = [each for each in draft.rglob("llama-server") if each.is_file()]
    if not servers:
        raise unavailable(f"{files[0].name} holds no llama-server. For source code, use `engine build`.")
    server = min(servers, key=lambda each: len(each.parts))
    for runtime in files[1:]:
        for library in unpack(runtime, unpacked / "runtime", report).iterdir():
            library.replace(server.parent / library.name)
    _try(server, files[0].name, for_gpu, scratch)
    return inventory.add(draft, replace(receipt, server=str(server.relative_to(draft)))).name


def _try(server: Path, name: str, for_gpu: bool, scratch: Path) -> None:
    try_out(scratch, print, server=str(server), name=name)
    if for_gpu and not asyncio.run(probe.list_devices(server)):
        raise unavailable(f"{name} finds no GPU.")


def _stem(archive: str) -> str:
    """b11500-ubuntu-x64 for llama-b11500-bin-ubuntu-x64.tar.gz."""
    return re.sub(r"^llama-|-bin(?=-)|\.(tar(\.\w+)?|tgz)$", "", archive.lower())


def _this_machine() -> Machine:
    gpus, (library, version) = detect_gpus(), platform.libc_ver()
    glibc = tuple(map(int, re.findall(r"\d+", version))) if library == "glibc" else ()
    cuda, cards = ask_cuda() if Gpu.NVIDIA in gpus else ((0, 0), ())
    # ROCm's archive brings no runtime.
    rocm = Path("/dev/kfd").exists() and Path(os.environ.get("ROCM_PATH") or "/opt/rocm").exists()
    return Machine(platform.system(), platform.machine(), glibc, gpus, cuda, cards, rocm)
