"""Which engine a config's choice stands for, and getting it into the cache."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import structlog

from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.library import conda
from gateway.library.disk import discard
from gateway.library.engines import probe
from gateway.library.engines.gpu import detect_gpus, variants_for
from gateway.library.engines.inventory import CONDA, PINNED, Inventory, Receipt
from gateway.library.engines.locate import locate
from gateway.library.failure import unavailable, writing_to
from gateway.library.job import Worker, ask, worker_in

CONDA_BUILD = 9222
log = structlog.get_logger()


class Engines:
    def __init__(self, folder: Path) -> None:
        self.inventory = Inventory(folder)
        self._folder = folder

    def find(self, choice: EngineChoice) -> Engine | None:
        """What `get` would return without installing anything. It only reads a few small files."""
        with suppress(GatewayError, OSError):
            if isinstance(choice, Path):
                return locate(choice)
            if receipt := self._resolve(choice):
                return self._locate(receipt)
        return None

    async def get(self, choice: EngineChoice, on_progress: OnProgress | None = None) -> Engine:
        """The engine for a choice, which is installed first if need be."""
        if isinstance(choice, Path):
            return locate(choice)
        found = self._resolve(choice)
        if found and (not isinstance(choice, int) or choice == CONDA_BUILD):
            return self._locate(found)
        if isinstance(choice, int):
            return self._locate(await self._from_conda(choice, on_progress))
        try:
            return self._locate(await self._from_release(choice or PINNED, on_progress, again=False))
        except GatewayError as error:
            if choice:
                raise unavailable(f"{error} `llama-gateway engine build {choice}` compiles it.") from error
            log.warning(
                f"no release of llama.cpp can be had, so {CONDA}'s build serves", reason=error.message
            )
        return self._locate(await self._from_conda(CONDA_BUILD, on_progress))

    async def refresh(self, choice: EngineChoice, on_progress: OnProgress | None = None) -> None:
        """Installs what should succeed an installed engine, if it can be had. `find` then gives that.

        This concerns the fallback, `latest`, and a release that was picked for other GPUs.
        """
        if isinstance(choice, Path | int) or (found := self._resolve(choice)) is None:
            return
        outgrown = found.origin == CONDA or (found.origin == "release" and set(found.gpus) != detect_gpus())
        if choice == "latest" or (outgrown and found != self.inventory.follow("chosen")):
            try:
                await self._from_release(choice or PINNED, on_progress, again=True)
            except GatewayError as error:
                log.info("keeping the installed engine", engine=found.name, reason=error.message)

    async def exists(self, build: int | str) -> bool:
        """Whether a build is published. Raises if that cannot be found out."""
        if isinstance(build, int):
            return bool(await ask("packages:search", channel=CONDA, spec=f"llama.cpp {build}.*"))
        return bool(await self.look_up(build))

    async def look_up(self, tag: str) -> str:
        """The tag of the release that a tag or `latest` stands for. Empty if there is none."""
        return await ask("engines.releases:own_tag", tag=tag)

    async def install(self, what: int | str | Path, on_progress: OnProgress | None = None) -> str:
        """Installs conda-forge's build of a number, a tag's release, or an archive. Returns its name."""
        if isinstance(what, int):
            return (await self._from_conda(what, on_progress)).name
        if isinstance(what, str) and "://" not in what:
            return (await self._from_release(what, on_progress, again=True)).name
        async with self._worker("archive", on_progress) as worker:
            return await worker.run("engines.install:install_archive", folder=self._folder, location=what)

    async def use(self, name: str) -> Engine:
        """Makes an installed engine the default, once it has answered with a tiny model."""
        if not (receipt := self._named(name)).runs_here:
            raise unavailable(f"{name} was compiled for another CPU. Run `llama-gateway engine build`.")
        engine = self._locate(receipt)
        await ask("engines.trial:try_out", server=engine.server, name=engine.name)
        self.inventory.point("chosen", engine.name)
        return engine

    def remove(self, name: str) -> None:
        folder = self._folder / self._named(name).name
        for process in psutil.process_iter(["exe", "cmdline"]):
            paths = [process.info["exe"] or "", *(process.info["cmdline"] or ())[:2]]  # or a script's
            if any(Path(path).is_relative_to(each) for path in paths for each in (folder, folder.resolve())):
                raise unavailable(
                    f"{folder.name} is in use by process {process.pid}. "
                    "Choose another with `llama-gateway engine use`, and wait for the gateway to take it up."
                )
        with writing_to(self._folder):
            discard(trash := folder.with_name(f".{folder.name}.removed"))
            folder.replace(trash)
            self.inventory.forget(folder.name)
        discard(trash)

    def _resolve(self, choice: int | str | None) -> Receipt | None:
        if isinstance(choice, int):
            return self.inventory.read(_conda_name(choice))
        if choice == "latest":
            return self.inventory.follow("latest")
        chosen = self.inventory.follow("chosen")
        if choice is None:
            return chosen or self._resolve(PINNED) or self._resolve(CONDA_BUILD)
        known = filter(None, (chosen, *self.inventory))
        return next((each for each in known if choice in each.tags and each.runs_here), None)

    def _named(self, name: str) -> Receipt:
        """By its name, or by a tag or a number such as 9222 that only one engine has."""
        known, word = {each.name: each for each in self.inventory}, name.lower()
        if word in known:
            return known[word]
        found = [each for each in known if word in (*known[each].tags, each.partition("-")[0])]
        if len(found) > 1:
            raise unavailable(f"{name} may be any of {', '.join(found)}. Give the whole name.")
        if not found:
            raise unavailable(f"There is no engine {name}. Installed: {', '.join(known) or 'none'}.")
        return known[found[0]]

    def _locate(self, receipt: Receipt) -> Engine:
        try:
            return locate(self._folder / receipt.name / receipt.server, receipt.name)
        except GatewayError:
            raise unavailable(
                f"{receipt.name} has no llama-server. Run `llama-gateway engine remove {receipt.name}`."
            ) from None

    async def _from_release(self, tag: str, on_progress: OnProgress | None, *, again: bool) -> Receipt:
        async with self._worker(tag, on_progress) as worker:
            if not again and (found := self._resolve(tag)):  # another process was quicker
                return found
            name = await worker.run("engines.install:install_release", folder=self._folder, tag=tag)
            if tag == "latest":
                self.inventory.point("latest", name)
        return self._named(name)

    @asynccontextmanager
    async def _worker(self, of: str, on_progress: OnProgress | None) -> AsyncIterator[Worker]:
        with writing_to(folder := self._folder):
            async with worker_in(folder / f".{of}.lock", folder / f".{of}.partial", on_progress) as worker:
                yield worker

    async def _from_conda(self, build: int, on_progress: OnProgress | None) -> Receipt:
        receipt, label = Receipt(_conda_name(build), CONDA), f"llama.cpp {build}"
        best, *others = ([f"llama.cpp {build}.* {variant}*"] for variant in variants_for(detect_gpus()))
        try:
            await conda.install(best, self._folder / receipt.name, on_progress, fallbacks=others, label=label)
        except GatewayError as error:
            raise unavailable(f"{error} `llama_server:` names a llama-server of your own.") from error
        await probe.help_text(self._locate(receipt).server, label)
        return receipt


def _conda_name(build: int) -> str:
    return f"{build}-{variants_for(detect_gpus())[0]}"
