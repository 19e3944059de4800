"""Keeps llama.cpp's own `config.ini` from changing a backend behind the gateway's back.

The user's copy is hidden through the environment. Nothing hides the system's, so one that sets a flag is
refused: the gateway would plan memory for, and check requests against, a server other than the one that runs.
"""

import re
from pathlib import Path

_READ = re.compile(r"using config file: (.+)")
_SECTION = re.compile(r"^\s*\[(.*)\]\s*(?:[;#].*)?$", re.MULTILINE)


def hidden_settings(printed: str) -> str | None:
    """What is wrong, if the log of a llama.cpp program names a file that sets anything."""
    for name in _READ.findall(printed):
        if keys := keys_for_all_models(Path(name.strip()).read_text(errors="replace")):
            return (
                f"llama-server takes `{keys[0]}` from {name.strip()}, which the gateway cannot plan for. "
                "Move that file's settings to the model's `args`, or into a section with a name"
            )
    return None


def keys_for_all_models(text: str) -> list[str]:
    """Those before the first section, and under `[*]` and `[default]`."""
    parts = ["*", *_SECTION.split(text)]
    bodies = (body for name, body in zip(parts[::2], parts[1::2], strict=True) if name in ("*", "default"))
    keys = (key for body in bodies for key in re.findall(r"^\s*([\w.-]+)\s*=", body, re.MULTILINE))
    return [key for key in keys if key != "version"]
