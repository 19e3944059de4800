"""One life of a replica: a process of ours, or a connection to a server that someone else runs."""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from gateway.backend import log
from gateway.backend.backend import Backend, answers, do_least_work, measure_pace, shows_slots, wait_until_up
from gateway.backend.http import Endpoint, Stalled, TransportError, Unreachable
from gateway.backend.openai import OpenAIBackend, listing
from gateway.backend.pace import CORE_PRODUCTS, DEFAULT_BATCH, IMAGE_PRODUCTS, SAMPLE_TOKENS, Pace
from gateway.backend.probe import read_capabilities
from gateway.backend.process import LOG_LINES, Process, ProcessMeter, child_environment
from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.model import Kind
from gateway.fleet.base import Model
from gateway.fleet.blame import Cause, cause_of_exit
from gateway.library.answers import ProbeCache
from gateway.library.models.architecture import refusal
from gateway.library.models.rerankers import loadable
from gateway.placement import tuning
from gateway.placement.command import Launch
from gateway.placement.devices import host_cores
from gateway.placement.hardware import Hardware
from gateway.placement.place import HOST, Shares, on_gpus
from gateway.promptcache.cache import CacheSetup, PromptCache
from gateway.promptcache.spec import SAVE_PATH

EXIT_GRACE = 0.5  # a dying process closes its sockets a little before its status can be read
KNOCK_SECONDS = 3  # for a remote server that is being restarted
RECHECK_SECONDS = 5  # for one that was replaced while no request noticed
AUTO_SLOTS = 4  # what llama-server picks without --parallel, and then the slots share one KV cache


class LoadFailed(Exception):
    """A replica did not come up. `by_chance` means that this says nothing about its model."""

    def __init__(self, reason: str, by_chance: bool = False) -> None:
        super().__init__(reason)
        self.by_chance = by_chance


class OutOfMemory(LoadFailed):
    """A load ran out of GPU memory."""


class FileReplaced(LoadFailed):
    def __init__(self) -> None:
        super().__init__("its file was replaced", by_chance=True)


class Instance(ABC):
    """A replica from one load to its end. A restart makes a new instance."""

    backend: Backend
    pid: int | None = None
    address = ""  # of a server that someone else runs
    launch: Launch | None = None  # of a process of ours
    setup = CacheSetup(())
    threads: int | None = None  # None where llama.cpp chooses

    def __init__(self) -> None:
        self.failure: tuple[Cause, str] | None = None
        self.witnesses: int | None = None  # how many requests it had when it failed
        self.ended = asyncio.Event()
        self.stopping = asyncio.Event()

    @abstractmethod
    async def load(self, before: Capabilities | None) -> None:
        """Sets `backend`, or raises LoadFailed. `before` is from the last load of such a replica."""

    async def serve(self) -> None:
        """Returns when it has died or is told to stop."""
        await self.stopping.wait()

    async def end(self) -> None:
        self.ended.set()

    def log_lines(self) -> list[str]:
        return []

    def taken(self, planned: Shares) -> Shares:
        """The memory that loading really took; empty if unknown."""
        return {}

    @abstractmethod
    async def diagnose(self, stalled: bool) -> tuple[Cause, str] | None:
        """Why it must go out of service, or None if only one connection failed."""


class LocalInstance(Instance):
    """A llama-server process of our own."""

    launch: Launch
    _process: Process  # once `pid` is set

    def __init__(
        self,
        launch: Launch,
        hardware: Hardware,
        folder: Path,
        threads: int | None,
        answers: ProbeCache,
        cache: PromptCache,
    ) -> None:
        super().__init__()
        self._answers = answers
        self.launch, self._hardware, self._folder, self._threads = launch, hardware, folder, threads
        self.threads = flags.number(launch.args, flags.THREADS) or threads
        self._cache = cache

    async def load(self, before: Capabilities | None) -> None:
        try:
            async with loadable(self.launch.model, self._answers.folder.parent / "rerankers") as file:
                await self._load(file, before)
        except GatewayError as error:
            raise LoadFailed(error.message) from None

    async def _load(self, file: Path, before: Capabilities | None) -> None:
        launch, cache = self.launch, self._cache
        setup = self.setup = await cache.set_up(launch, self._folder)
        saves = setup.spec is not None and not flags.has(launch.args, [SAVE_PATH])
        cores = self.threads or host_cores()
        started = replace(launch, args=setup.args, model=replace(launch.model, path=file))
        command = started.command(self._threads, tuning.tuning_flags(launch, cores))
        try:
            environment = child_environment(launch.environment().items())
            process = Process(command, self._folder, environment, saves)
        except OSError as error:  # of the program, of its folder or of the socket's
            raise LoadFailed(f"cannot start llama-server: {error}") from None
        self._process, self.pid = process, process.pid
        endpoint = Endpoint(process.socket)
        prompt_until = time.monotonic() + KNOCK_SECONDS

        def alive() -> bool:
            return not process.exited.done() and (time.monotonic() < prompt_until or not process.frozen)

        try:
            await wait_until_up(endpoint, alive)
            capabilities = await read_capabilities(endpoint, before, self._memo())
        except (TransportError, GatewayError, ValueError) as error:
            await asyncio.wait([process.exited], timeout=EXIT_GRACE)
            if not process.exited.done():
                raise LoadFailed(f"llama-server did not come up: {error}", process.frozen) from None
            status = process.exited.result()
            lines = f"llama-server {log.describe_exit(status)}:", *log.telling_lines(process.log)
            reason = refusal("\n".join(process.log)) or "\n".join(lines)
            if launch.gpus and log.ran_out_of_memory(process.log):
                raise OutOfMemory(reason) from None
            raise LoadFailed(reason, status != 0 and cause_of_exit(status) is Cause.OUTSIDE) from None
        n_ctx = min(capabilities.n_ctx, launch.batch or capabilities.n_ctx)
        capabilities = replace(
            capabilities,
            n_ctx=n_ctx,
            shared_kv=launch.shared_kv,
            kv_tokens=max(launch.cache, n_ctx) if launch.shared_kv else None,
            token_types=file != launch.model.path,
            speculation=",".join(tuning.speculation(launch)),
            lowered_batch=bool(tuning.batch(launch, cores)),
        )
        self.backend = Backend(endpoint, capabilities)
        self.backend.silence.pace = _pace(launch, cores)
        self.backend.silence.meter = ProcessMeter(process.pid)
        try:
            if "--no-warmup" not in launch.args:
                await measure_pace(self.backend, launch.model.card.kind, math.inf)
            elif launch.computes_on_host:
                self.backend.silence.pace.assume_one_core()
            await cache.attach(launch, self._folder, setup, self.backend, process.socket.parent)
        except TransportError as error:
            raise LoadFailed(f"llama-server failed at its first token: {error}") from None

    async def serve(self) -> None:
        stop: asyncio.Future[Any] = asyncio.ensure_future(self.stopping.wait())
        try:
            await asyncio.wait([stop, self._process.exited], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop.cancel()
        if not self.stopping.is_set():
            self.failure = self._exit()
        elif not self.failure:
            await self._cache.save_all(self.backend)

    async def end(self) -> None:
        if hasattr(self, "backend"):
            self._cache.detach(self.backend)
        if self.pid:
            self._process.kill()
            await asyncio.wait([self._process.exited])
        await super().end()

    def log_lines(self) -> list[str]:
        return list(self._process.log) if self.pid else []

    def taken(self, planned: Shares) -> Shares:
        launch, lines = self.launch, list(self._process.log)
        if not on_gpus(planned):
            return {HOST: max(self._process.resident_bytes, launch.model.card.file_bytes)}
        logged = log.buffers(lines)
        if not logged or len(lines) == LOG_LINES:
            return {}
        if launch.projector and launch.projector_gpu:  # of which only the compute buffer is logged
            logged[launch.projector_gpu] += launch.projector_bytes
        # A mapped file is logged from its first tensor in system memory to its last, so the plan is truer.
        return planned | on_gpus(self._hardware.shares(launch.build, logged))

    async def diagnose(self, stalled: bool) -> tuple[Cause, str] | None:
        if not stalled:
            await asyncio.wait([self._process.exited], timeout=EXIT_GRACE)
        if self._process.exited.done():
            return self._exit()
        if self._process.frozen:
            return Cause.OUTSIDE, "llama-server was stopped by a signal"
        try:
            await self.backend.endpoint.fetch("GET", "/health", seconds=2)
        except Unreachable:  # after SIGTERM it closes its socket, and then waits for ever for open streams
            await asyncio.wait([self._process.exited], timeout=2 * EXIT_GRACE)
            if self._process.exited.done():
                return self._exit()
            return Cause.OUTSIDE, "llama-server was told to stop"
        except TransportError:  # it may be writing a core file, which takes far longer than the grace
            return Cause.STALL if stalled else Cause.CRASH, "llama-server stopped answering"
        return (Cause.STALL, "llama-server made no progress") if stalled else None

    def _memo(self) -> ProbeCache:
        """Where the template's file lies plays no part, since its text is in each question."""
        launch = self.launch
        file = flags.value(launch.args, flags.TEMPLATE_FILE)
        about = f"{launch.build.engine.identity} {[each for each in launch.args if each != file]} "
        return ProbeCache(self._answers.folder, about)

    def _exit(self) -> tuple[Cause, str]:
        status = self._process.exited.result()
        return cause_of_exit(status), f"llama-server {log.describe_exit(status, was_up=True)}"


class RemoteInstance(Instance):
    """A server under `urls`, which someone else runs."""

    def __init__(self, url: str, settings: ModelSettings, stall: float) -> None:
        super().__init__()
        self.address, self._settings, self._stall = url, settings, stall
        self._endpoint = Endpoint.with_key(url, settings.api_key)

    async def load(self, before: Capabilities | None) -> None:
        try:
            await self._connect(before)
        except TransportError as error:
            raise LoadFailed(f"{self.address}: {error}") from None
        except (GatewayError, ValueError) as error:
            advice = "If it is not llama.cpp but another server of OpenAI's API, set `api: openai`"
            raise LoadFailed(f"{self.address}: {str(error).rstrip('.')}. {advice}") from None

    async def _connect(self, before: Capabilities | None) -> None:
        give_up = time.monotonic() + KNOCK_SECONDS
        await wait_until_up(self._endpoint, lambda: time.monotonic() < give_up)
        capabilities = self._found = await read_capabilities(self._endpoint, before)
        kind = self._settings.kind
        if not (has_slots := await shows_slots(self._endpoint, self._stall)):
            message = "without /slots a hang is found late; start the server with --slots"
            structlog.get_logger().warning(message, url=self.address)
            await do_least_work(self._endpoint, kind, self._stall)
        given = self._settings
        automatic = capabilities.slots == AUTO_SLOTS
        capabilities = replace(
            capabilities,
            n_ctx=min(capabilities.n_ctx, given.context or capabilities.n_ctx),
            slots=min(capabilities.slots, given.slots or capabilities.slots),
            shared_kv=automatic if given.shared_kv is None else given.shared_kv,
        )
        self.backend = Backend(self._endpoint, capabilities, kind)
        pace = self.backend.silence.pace
        try:
            await measure_pace(self.backend, kind, self._stall)
        except Stalled:  # it is that slow, or busy with someone else
            pace.learn(SAMPLE_TOKENS, self._stall)
        if not has_slots:
            pace.batch = math.inf
        elif kind is not Kind.CHAT:  # an input to embed or rerank is read in one piece
            pace.batch = max(capabilities.n_ctx if kind else 0, DEFAULT_BATCH)

    async def serve(self) -> None:
        rechecking = asyncio.create_task(self._until_replaced())
        try:
            await super().serve()
        finally:
            rechecking.cancel()

    async def _until_replaced(self) -> None:
        """Requests are checked against its build, vocabulary, context and template."""
        found = self._found
        while found == self._found:
            await asyncio.sleep(RECHECK_SECONDS)
            with contextlib.suppress(TransportError, GatewayError, ValueError):  # a request will find that
                found = await read_capabilities(self._endpoint, found)
        self.failure = self.failure or (Cause.LOST, "the server was replaced")
        self.stopping.set()

    async def diagnose(self, stalled: bool) -> tuple[Cause, str] | None:
        if stalled:
            return Cause.STALL, "the server made no progress"
        return None if await answers(self._endpoint, 2) else (Cause.LOST, "the server went away")


class OpenAIInstance(Instance):
    """A server under `urls` with `api: openai`."""

    def __init__(self, url: str, model: Model) -> None:
        super().__init__()
        self.address, self._settings = url, model.settings
        self._name = model.settings.remote_model or model.name
        self._endpoint = Endpoint.with_key(url, model.settings.api_key)

    async def load(self, before: Capabilities | None) -> None:
        try:
            listed, given = await listing(self._endpoint, self._name), self._settings
        except TransportError as error:
            raise LoadFailed(f"{self.address}: {error}") from None
        self.backend = OpenAIBackend(self._endpoint, listed, given.context, given.slots, given.kind)

    async def diagnose(self, stalled: bool) -> tuple[Cause, str] | None:
        try:
            await listing(self._endpoint, self._name)
        except TransportError:
            return Cause.LOST, "the server went away"
        return None


def _pace(launch: Launch, cores: int) -> Pace:
    """What is known of it before it has read anything."""
    ours = tuning.batch(launch, cores) or (launch.context if launch.batch else DEFAULT_BATCH)
    apart = bool(launch.gpus) and not launch.projector_gpu
    return Pace(
        width=launch.model.card.embedding_length or Pace().width,
        batch=flags.number(launch.args, flags.BATCH) or ours,
        image_seconds=apart * IMAGE_PRODUCTS / (CORE_PRODUCTS * cores),
    )
