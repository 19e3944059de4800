"""Runs an engine briefly, to learn whether it works here and what it offers. These calls block."""

import re
import subprocess
import sys
from pathlib import Path

from gateway.backend.process import child_environment
from gateway.core.model import Engine
from gateway.library.failure import unavailable

SECONDS = 120  # Metal compiles its shaders at the first start
# A script for another process, since it loads the GPU drivers, and may meet an illegal instruction.
_SYSTEM_INFO = """
import ctypes, os, sys
llama = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
llama.llama_print_system_info.restype = ctypes.c_char_p
os.chdir(sys.argv[2])  # ggml looks for its backends here, as the server's does beside the server
llama.ggml_backend_load_all()
print(llama.llama_print_system_info().decode(), flush=True)
"""


def help_text(server: Path, name: str) -> str:
    """Raises unless the server runs on this machine and is new enough."""
    text = _output(name, server, "--help")
    if "--ctx-size" not in text:
        raise unavailable(f"{name} is not a llama-server: its --help lists no --ctx-size.")
    if not re.search(r"--fit\b", text):
        raise unavailable(
            f"{name} is too old for this gateway, which needs a llama.cpp of 2026 or later. "
            "Run `llama-gateway engine install`, with no `llama_build` or `llama_server` in the config."
        )
    return text


def lists_gpu(server: Path, name: str) -> bool:
    return bool(re.search(r"\([1-9]\d* MiB, \d+ MiB free\)", _output(name, server, "--list-devices")))


def cpu_features(engine: Engine) -> tuple[str, ...]:
    """What the engine's CPU backend says that it uses. Empty for a statically linked server."""
    if engine.library is None:
        return ()
    backends = engine.server.resolve().parent
    info = _output(engine.name, sys.executable, "-IS", "-c", _SYSTEM_INFO, engine.library, backends)
    section = re.search(r"\bCPU : ((?:\w+ = [^|]*\| )*)", info)
    return tuple(re.findall(r"(\w+) = 1 ", section[1])) if section else ()


def _output(name: str, *command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, input="", capture_output=True, errors="replace", env=child_environment(), timeout=SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise unavailable(f"{name} does not run on this machine ({error}).") from error
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2][-300:] or f"status {done.returncode}"
        raise unavailable(f"{name} does not run on this machine ({last_words}).")
    return done.stdout
