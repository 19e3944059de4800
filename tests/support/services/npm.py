"""Commands from npm, installed once into the user's cache."""

import subprocess
import tempfile
from pathlib import Path

from gateway.library.store import default_root


def installed(package, version):
    """The folder that holds the package's commands."""
    prefix = default_root().with_name("llama-gateway-tests") / f"{package.rpartition('/')[2]}-{version}"
    if not prefix.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
            quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
            draft = Path(scratch, "prefix")
            subprocess.run(["npm", "install", *quiet, "--prefix", draft, f"{package}@{version}"], check=True)
            draft.replace(prefix)
    return prefix / "node_modules"
