"""Which GPUs this machine has, and which variant of llama.cpp suits them."""

import ctypes
import os
import platform
import shutil
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path


class Gpu(StrEnum):
    NVIDIA = "NVIDIA"
    APPLE = "Apple"
    AMD = "AMD"
    INTEL = "Intel"


def variants_for(gpus: Collection[Gpu]) -> tuple[str, ...]:
    """How conda-forge's build strings start, best first. Not every build comes in every variant."""
    if Gpu.APPLE in gpus:
        return "mps", "cpu"  # its name for Metal
    if Gpu.NVIDIA in gpus:
        return "cuda", "vulkan", "cpu"
    return ("vulkan", "cpu") if gpus else ("cpu",)


def detect_gpus(root: Path = Path("/")) -> frozenset[Gpu]:
    """Goes by device nodes, because /sys also shows the GPUs that a container was not given."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return frozenset({Gpu.APPLE})
    found = set()
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/libcuda.so").exists():
        found.add(Gpu.NVIDIA)
    vendors = {"0x10de": Gpu.NVIDIA, "0x1002": Gpu.AMD, "0x8086": Gpu.INTEL}
    for node in root.glob("dev/dri/renderD*"):
        vendor = root / "sys/class/drm" / node.name / "device/vendor"
        if vendor.exists() and (gpu := vendors.get(vendor.read_text().strip())):
            found.add(gpu)
    return frozenset(found)


def cuda_compiler() -> str | None:
    toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def ask_cuda() -> tuple[tuple[int, int], tuple[int, ...]]:
    """The newest CUDA that the driver runs, and each card's compute capability, such as 86.

    For the worker process only, since it loads the driver.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (0, 0), ()

    def number(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        cuda[function](ctypes.byref(answer), *arguments)
        return answer.value

    cuda.cuInit(0)
    version, major, minor = number("cuDriverGetVersion"), 75, 76  # the attributes' ids
    cards = tuple(
        10 * number("cuDeviceGetAttribute", major, card) + number("cuDeviceGetAttribute", minor, card)
        for card in (number("cuDeviceGet", index) for index in range(number("cuDeviceGetCount")))
    )
    return (version // 1000, version % 1000 // 10), cards
