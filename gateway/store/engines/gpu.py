"""Which GPUs this machine has, and which variant of llama.cpp suits them."""

import platform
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
