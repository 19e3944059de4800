"""Describes a llama-server on this machine."""

import hashlib
import shutil
from pathlib import Path

from gateway.core.model import Engine
from gateway.library.failure import unavailable


def locate(binary: Path, name: str = "") -> Engine:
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
    return Engine(server, library, hashlib.sha256(repr(files).encode()).hexdigest()[:16], name or str(server))


def _library_of(server: Path) -> Path | None:
    for folder in (server.parent, server.parent.parent / "lib", server.parent.parent / "lib64"):
        for pattern in ("libllama.so", "libllama.dylib", "libllama.so.*", "libllama.*.dylib"):
            if matches := sorted(path for path in folder.glob(pattern) if path.is_file()):
                return matches[0]
    return None
