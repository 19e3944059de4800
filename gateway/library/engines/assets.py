"""Picks the archives that suit a machine from those that a release lists."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from gateway.library.engines.gpu import Gpu

_ASSET = re.compile(
    r"llama-[^-]+-bin-(ubuntu|macos)(?:-(cuda|rocm|vulkan)(?:-(\d+)\.(\d+)[\d.]*)?)?-(\w+)\.tar\.gz"
)
_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}
_TURING = 75  # the oldest card that CUDA 13 runs on
# Other cards get PTX, which a driver compiles only if it is as new as the toolkit that wrote it.
_PRECOMPILED = {86, 89, 103, 120, 121}


@dataclass(frozen=True, slots=True)
class Machine:
    """What decides which of a release's archives run on a machine."""

    system: str
    architecture: str
    glibc: tuple[int, ...] = ()
    gpus: frozenset[Gpu] = frozenset()
    cuda: tuple[int, int] = (0, 0)  # the newest that the driver runs
    cards: tuple[int, ...] = ()  # NVIDIA's, by compute capability
    rocm: bool = False


class Candidate(NamedTuple):
    """A build of a release that is worth trying here."""

    archives: tuple[str, ...]  # the engine's, then its runtime's
    for_gpu: bool  # and so of no use unless it lists one


def candidates(assets: Collection[str], machine: Machine) -> list[Candidate]:
    """Best first: CUDA or ROCm, then Vulkan, then the plain build, which on a Mac has Metal."""
    system = {"Linux": "ubuntu", "Darwin": "macos"}.get(machine.system)
    architecture = _ARCHITECTURES.get(machine.architecture, machine.architecture)
    ranked = []
    for match in filter(None, map(_ASSET.fullmatch, assets)):
        backend, version = match[2], (int(match[3] or 0), int(match[4] or 0))
        # What a program built on Ubuntu 24.04, or on 22.04, asks of glibc.
        glibc = (2, 38) if backend in ("cuda", "rocm") or architecture != "x64" else (2, 34)
        links = system == "macos" or machine.glibc >= glibc
        loads = links and (match[1], match[5]) == (system, architecture)
        if loads and _suits(backend, version, machine):
            archives = tuple(name for name in (match[0], f"cudart-{match[0]}") if name in assets)
            rank = (None, "vulkan", "rocm", "cuda").index(backend), version <= machine.cuda, version
            ranked.append((rank, archives, backend is not None))
    return [Candidate(archives, for_gpu) for _, archives, for_gpu in sorted(ranked, reverse=True)]


def _suits(backend: str | None, version: tuple[int, int], machine: Machine) -> bool:
    if backend == "cuda":
        if not machine.cards or (version >= (13, 0) and min(machine.cards) < _TURING):
            return False
        precompiled = version[0] == machine.cuda[0] and set(machine.cards) <= _PRECOMPILED
        return precompiled or version <= machine.cuda
    if backend == "rocm":
        return machine.rocm
    return backend is None or bool(machine.gpus)
