"""Which vector instructions this machine's CPU has."""

from contextlib import suppress
from functools import cache
from pathlib import Path

_GGML_NAMES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vbmi": "AVX512_VBMI",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}


@cache
def vector_instructions() -> tuple[str, ...]:
    """Under ggml's names. Empty where there is no /proc."""
    with suppress(OSError):
        words = set(Path("/proc/cpuinfo").read_text().split())
        return tuple(name for flag, name in _GGML_NAMES.items() if flag in words)
    return ()
