"""The part of `check-config` that asks llama.cpp: whether each engine exists, and takes the models' flags."""

import asyncio
import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gateway.backend.log import telling_lines
from gateway.backend.process import output_of
from gateway.config import flags
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.model import Engine
from gateway.library.engines import probe
from gateway.library.store import Store

_LOOKUP_SECONDS = 30
# llama-server looks for these files, devices and servers as it parses, and they may be on another machine.
_OF_A_MACHINE = {*flags.FILES, *flags.DEVICE, *flags.DRAFT_DEVICE, *flags.OVERRIDE_TENSOR, "-otd", "--rpc"}


async def check_engines(settings: Settings) -> tuple[list[str], list[str]]:
    """The faults, and what could not be checked. Installs nothing."""
    engines = Store().engines
    faults: list[str] = []
    doubts: list[str] = []
    local = {name: model for name, model in settings.without_variants().models.items() if model.source}
    for choice in dict.fromkeys([settings.usual_engine, *map(settings.engine_of, local.values())]):
        args = {name: m.args for name, m in local.items() if m.args and settings.engine_of(m) == choice}
        key = "llama_server" if isinstance(choice, Path) else "llama_build"
        engine = engines.find(choice)
        try:
            if engine and (choice or args):
                usage = await probe.help_text(engine.server, engine.name)
                for name, words in args.items():
                    found = await refusals(engine, usage, words, settings.folder)
                    faults += (f"models.{name}.args: {engine.name} {each}" for each in found)
        except GatewayError as error:
            faults.append(f"{key}: {error}")
        if engine:
            continue
        doubts += (f"the `args` of `{name}` were not checked: its engine is not installed" for name in args)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                if isinstance(choice, int | str) and not await engines.exists(choice):
                    lack = "llama.cpp has no release" if type(choice) is str else "conda-forge has no build"
                    faults.append(f"{key}: {lack} {choice}; leave the key out, or name a release's tag")
        except (GatewayError, TimeoutError) as error:
            doubts.append(f"could not check that `{key}: {choice}` exists. {str(error) or 'No answer came.'}")
    return faults, doubts


async def refusals(engine: Engine, usage: str, args: Sequence[str], folder: Path) -> list[str]:
    """By its help, `usage`, and then by its own parser, which prints that only if it took all before."""
    if found := [*misused(args, usage)]:
        return found
    groups = (each for each in flags.grouped(args) if each[0] not in _OF_A_MACHINE)
    words = [word for each in groups if not re.search("-(file|path|draft|tensor)$", each[0]) for word in each]
    printed = await output_of([str(engine.server), *words, "--help"], (), folder, errors=True)
    if "--ctx-size" in flags.in_help(printed) or not printed.strip():  # a refusal gives its reason
        return []
    return [f"refuses them: {' '.join(telling_lines(printed.splitlines(), 2))}"]


def misused(args: Sequence[str], help_text: str) -> Iterator[str]:
    """What is wrong with each flag that a server with this help would refuse."""
    known, is_value = flags.in_help(help_text), False
    heads = re.findall(r"^(-[\w-]+(?:, +-[\w-]+)*) \S", help_text, re.MULTILINE)
    with_value = flags.in_help("\n".join(heads))
    for word in args:
        flag = flags.name_of(word)
        if not is_value and re.fullmatch(r"--?[a-zA-Z][\w-]*", flag):
            if flag not in known:
                nearest = difflib.get_close_matches(flag.lower(), known, 1)
                yield f"has no flag {flag}" + (f"; did you mean {nearest[0]}?" if nearest else "")
            elif "=" in word:
                yield f"takes the value of {flag} as the next word, not after ="
        is_value = not is_value and word.replace("_", "-") in with_value
