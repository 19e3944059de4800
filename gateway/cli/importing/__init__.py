"""`llama-gateway import`: prints a config from Ollama's store, or from the file of llama-swap or LiteLLM.

Each of those has a module that fills in a `Draft`. The draft validates what it is given, and turns what is
refused, or was never read, into a comment. So what it prints loads, and nothing is lost in silence.
"""

import os
from pathlib import Path

from gateway.cli.check_engines import refusals
from gateway.cli.importing import litellm, llama_swap, ollama
from gateway.cli.importing.draft import Draft, Foreign
from gateway.config import flags
from gateway.config.load import ConfigError
from gateway.library.engines import probe
from gateway.library.store import Store

FILES = {"llama-swap": llama_swap.convert, "litellm": litellm.convert}
TOOLS = ("ollama", *FILES)


async def run(tool: str, path: Path | None) -> int:
    draft = Draft()
    if tool not in FILES:
        ollama.convert(path, draft)
    elif path is None:
        raise ConfigError(f"name the file: llama-gateway import {tool} config.yaml")
    else:
        FILES[tool](Foreign.read(path, tool), os.environ, draft)
        await _drop_refused_flags(draft)
    print(draft.render(), end="")
    return 0


async def _drop_refused_flags(draft: Draft) -> None:
    """Flags come and go between builds. Only our own engine is asked: no program that a file names is run."""
    own = {name: it for name, it in draft.models.items() if it.get("args") and "llama_server" not in it}
    if not (own and (engine := Store().engines.find(None))):
        return
    usage = await probe.help_text(engine.server, engine.name)
    for name, model in own.items():
        args, kept = model["args"], []
        if await refusals(engine, usage, args, Path()):
            for group in flags.grouped(args):
                if await refusals(engine, usage, group, Path()):
                    why = f"which {engine.name} refuses as it was given"
                    draft.note(f"Not carried over: {group[0]}, {why}.", name)
                else:
                    kept += group
            model["args"] = kept
