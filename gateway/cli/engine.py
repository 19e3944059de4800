"""`llama-gateway engine`: list, install, compile, choose and remove builds of llama.cpp."""

import argparse
import asyncio
import re
import signal
import sys
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from gateway.backend.tasks import Tasks
from gateway.cli.tables import indented_json, table
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.errors import GatewayError
from gateway.core.model import Engine, OnProgress
from gateway.library.bars import progress_bars
from gateway.library.engines import probe
from gateway.library.engines.advice import assess
from gateway.library.engines.build import build
from gateway.library.engines.engines import Engines
from gateway.library.engines.gpu import detect_gpus
from gateway.library.engines.inventory import PINNED
from gateway.library.engines.locate import locate
from gateway.library.failure import unavailable
from gateway.library.store import Store
from gateway.placement.devices import host_cores, host_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, text: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=text, description=text)

    action("list", "Show the installed engines.").add_argument("--json", action="store_true", help="as JSON")
    for name, text, forms in (
        ("install", "Install a release of llama.cpp, and make it the default.", "BUILD|ARCHIVE"),
        ("build", "Compile llama.cpp for this machine, and make it the default.", "BUILD|FOLDER|ARCHIVE"),
    ):
        about = f"a tag (default {PINNED}), `latest`, a path or a URL"
        action(name, text).add_argument("what", nargs="?", default=PINNED, metavar=forms, help=about)
    action("use", "Make an installed engine the default.").add_argument("name", metavar="NAME")
    action("remove", "Delete an engine that no backend is running.").add_argument("name", metavar="NAME")


async def run(args: argparse.Namespace) -> int:
    engines = Store().engines
    match args.action:
        case "list":
            print(_listing(engines, args.json))
        case "remove":
            engines.remove(args.name)
            print(f"Removed {args.name}.")
        case "use":
            await _choose(engines, args.name)
        case action:
            obtain = _install if action == "install" else _build
            with progress_bars() as on_progress:
                name = await obtain(engines, _parse(args.what, action), on_progress)
            await _choose(engines, name)
    return 0


async def refreshing(settings: Settings, serving: Awaitable[int]) -> int:
    """Serves, and meanwhile fetches any engine that should succeed one in use."""
    choices = {settings.engine_of(model) for model in settings.models.values() if model.source}
    choices |= {settings.usual_engine} if settings.models_dir or settings.allow_pull else set()
    tasks = Tasks(Exception)  # the installed engine serves, whatever becomes of these
    for choice in choices:
        tasks.spawn(Store().engines.refresh(choice))
    try:
        return await serving
    finally:
        await tasks.cancel()


def _parse(what: str, action: str) -> int | str | Path:
    """A number, a tag or a URL, or else a path."""
    name = what.strip().lower()
    if re.fullmatch(r"\d{1,9}|b\d+|v\d+(\.\d+){2}(-rc[\d.]*)?|latest", name, re.ASCII):
        return int(name) if name.isdecimal() else name
    if "://" in what:
        return what
    if not (path := Path(what).expanduser()).exists():
        kinds = "a file, a folder" if action == "build" else "a file"
        raise unavailable(f"{what} is not {kinds}, a URL or a tag such as {PINNED}.")
    return path.resolve()


async def _install(engines: Engines, what: int | str | Path, on_progress: OnProgress) -> str:
    try:
        return await engines.install(what, on_progress)
    except GatewayError as error:
        if not isinstance(what, str) or "://" in what:
            raise
        if what == "latest" or (found := engines.find(what)) is None:
            raise unavailable(f"{error} `llama-gateway engine build` compiles llama.cpp instead.") from error
        print(f"{error} {found.name} is installed already.", file=sys.stderr)
        return found.name


async def _build(engines: Engines, what: int | str | Path, on_progress: OnProgress) -> str:
    source = f"b{what}" if isinstance(what, int) else what
    if what == "latest" and not (source := await engines.look_up("latest")):
        raise unavailable("The release site names no latest release. Name a tag.")
    # As for Ctrl-C: the compilers stop, and what they have finished is kept.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    before = engines.find(None)
    name = await build(engines.inventory, source, host_cores(), host_memory().free, on_progress)
    if what == "latest":
        engines.inventory.point("latest", name)
    built = locate(engines.inventory.folder / name / "bin/llama-server", name)
    if before and detect_gpus() and await _lists_gpu(before) and not await _lists_gpu(built):
        raise unavailable(
            f"{name} is built, but {before.name} stays in use, because only that finds the GPU. Install the "
            f"CUDA toolkit or the Vulkan SDK and build again, or run `llama-gateway engine use {name}`."
        )
    return name


async def _choose(engines: Engines, name: str) -> None:
    engine = await engines.use(name)
    status = await assess(engine, await _lists_gpu(engine))
    print(f"{engine.name} is now the engine, except where a config sets `llama_build` or `llama_server`.")
    if status.kernels:
        print(f"Kernels: {' '.join(status.kernels)}")
    if status.advice:
        print(f"warning: {status.advice}", file=sys.stderr)


async def _lists_gpu(engine: Engine) -> bool:
    with suppress(GatewayError):
        return bool(await probe.list_devices(engine.server))
    return False


def _listing(engines: Engines, as_json: bool) -> str:
    default, listed, rows = engines.find(None), [], []
    for each in engines.inventory:
        folder, used = engines.inventory.folder / each.name, bool(default and default.name == each.name)
        size = sum(file.lstat().st_size for file in folder.rglob("*"))
        about = {"name": each.name, "default": used, "origin": each.origin, "tags": each.tags, "bytes": size}
        listed.append(about | {"server": str(folder / each.server)})
        rows.append((each.name, "yes" if used else "", each.origin, format_size(size)))
    if as_json:
        return indented_json({"engines": listed})
    return table(("NAME", "DEFAULT", "FROM", "SIZE"), rows) if rows else "No engine is installed yet."
