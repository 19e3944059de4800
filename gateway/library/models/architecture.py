"""Asks a llama-server whether it knows an architecture, by giving it a GGUF that holds only that name."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

from gateway.backend.process import child_environment
from gateway.library.failure import unavailable

_SECONDS = 30
_LACKING = re.compile(r"(?:unknown|unsupported) model architecture: '([^'\n]{0,64})")


def refusal(log: str) -> str | None:
    """The message for a user, if llama.cpp's log says that it lacks the model's architecture."""
    found = _LACKING.search(log)
    return found and (
        f"This build of llama.cpp does not know the architecture {found[1]!r}. Get a newer one with "
        "`llama-gateway engine install latest` or `llama-gateway engine build`, "
        "or name one under `llama_build`."
    )


def check_architecture(server: Path, architecture: str, advice: str = "") -> None:
    """Blocks. A server that cannot say passes, since the real load will tell."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text.encode())) + text.encode()

    # With no sizes and no tensors there is nothing to allocate, and every load of it fails at once.
    probe = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + string("general.architecture")
    probe += struct.pack("<I", 8) + string(architecture[:64]) + bytes(32)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.gguf").write_bytes(probe)
        try:
            log = subprocess.run(
                [server, "--model", "probe.gguf", "--device", "none"],
                env=child_environment([("LLAMA_ARG_HOST", "probe.sock")]),  # so it takes no port
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
            ).stderr
        except (OSError, subprocess.TimeoutExpired):
            return
    if message := refusal(log.decode(errors="replace")):
        raise unavailable(f"{message} {advice}".strip())
