"""A small pool of child processes, where untrusted input meets native code and heavy checks."""

import asyncio
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakSet

from gateway.backend.process import child_environment
from gateway.checks.sandbox import worker
from gateway.core.errors import Code, GatewayError
from gateway.core.sender import ANONYMOUS
from gateway.core.share import FairShare

T = TypeVar("T")
NICER = 10
_PING = worker.frame((os.getpid, ()))
_Outcome = tuple[Any, Exception | None]
# The API key that a task works for. The tasks that it starts inherit it.
ASKER = ContextVar("asker", default="")


class SandboxExceeded(Exception):
    """A call overran a cap or crashed. `reason` completes "the check ...".

    It is `transient` when the machine may be to blame rather than the input.
    """

    def __init__(self, reason: str, *, transient: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.transient = reason, transient


class _WorkerLost(SandboxExceeded):
    """It was killed from outside, or could not start. Another worker may well succeed."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, transient=True)


@dataclass(frozen=True, slots=True)
class Caps:
    cpu_seconds: float = 10
    wall_seconds: float = 30
    memory_bytes: int = 2 << 30
    lane_width: int = 2  # calls of one key at once in each of the two lanes, which have one place more
    quick_seconds: float = 0.5
    idle_seconds: float = 300
    waiters: int = 256  # calls that may wait for a lane, divided among the keys that wait


class Sandbox:
    """A pool of worker processes that run functions under caps, and that API keys share fairly.

    Calls start in a quick lane and move to a slow one if they last, so cheap ones keep flowing. A call that
    finds the slow lane full is stopped and run again in its turn, so it must be pure. No key can fill a lane,
    or use up the workers that are warm.
    """

    def __init__(self, caps: Caps | None = None) -> None:
        self._caps = caps or Caps()
        self._quick = FairShare(self._caps.lane_width + 1)
        self._slow = FairShare(self._caps.lane_width + 1)
        self._idle: dict[Process, asyncio.TimerHandle] = {}
        self._exits: dict[Process, asyncio.Task[int]] = {}
        self._lowered: WeakSet[Process] = WeakSet()
        self._spare: asyncio.Task[None] | None = None
        self._closed = False
        self._calls: Counter[str] = Counter()  # by key, waiting or running

    @property
    def waiting(self) -> int:
        return self._quick.waiting + self._slow.waiting

    async def start(self) -> None:
        """Starts one worker ahead of the first call."""
        await self.run(os.getpid)

    async def check(
        self, fn: Callable[..., T], *args: object, overrun: Callable[[str], GatewayError], ahead: bool = False
    ) -> T:
        """Like `run`, with errors for a client. `overrun` words the one for input that exceeded a cap."""
        try:
            return await self.run(fn, *args, ahead=ahead)
        except SandboxExceeded as error:
            if error.transient:
                message = f"a check in the gateway {error.reason}; send the request again"
                raise GatewayError(Code.MODEL_UNAVAILABLE, message) from error
            raise overrun(error.reason) from error

    async def run(self, fn: Callable[..., T], *args: object, ahead: bool = False) -> T:
        """Calls a module-level function in a worker. Its `GatewayError` is raised here.

        `ahead` is for checking an answer. Its work is done already, so it may join a queue twice as long.
        """
        key, places = ASKER.get(), self._caps.waiters * (1 + ahead)
        if self._quick.is_crowded(key, places) or self._slow.is_crowded(key, places):
            raise GatewayError(Code.QUEUE_FULL, "too many constraints wait to be checked", retry_after=1)
        try:
            request = worker.frame((fn, args))
        except RecursionError:
            raise SandboxExceeded("met input that nests too deeply") from None
        self._calls[key] += 1
        try:
            result, error = await self._schedule(key, request)
        except _WorkerLost:
            for process in list(self._idle):  # whatever killed one may have killed them all
                self._retire(process)
            result, error = await self._schedule(key, request)
        finally:
            self._calls -= Counter([key])
        if isinstance(error, MemoryError):
            raise SandboxExceeded("ran out of memory")
        if isinstance(error, RecursionError):
            raise SandboxExceeded("met input that nests too deeply")
        if error:
            raise error
        return cast(T, result)

    async def close(self) -> None:
        self._closed = True
        if self._spare:
            self._spare.cancel()
            await asyncio.wait([self._spare])
        for process in list(self._exits):
            self._retire(process)
        await asyncio.gather(*self._exits.values())

    async def _schedule(self, key: str, request: bytes) -> _Outcome:
        async with AsyncExitStack() as quick_lane:
            await quick_lane.enter_async_context(self._quick.place(key))
            call = asyncio.create_task(self._call(await self._take(key), request))
            try:
                await asyncio.wait([call], timeout=self._caps.quick_seconds)
                if call.done():
                    return call.result()
                if self._slow.try_take(key, 1):
                    try:
                        await quick_lane.aclose()
                        return await call
                    finally:
                        self._slow.give_back(key)
            finally:
                call.cancel()
        async with self._slow.place(key):
            return await self._call(await self._take(key), request)

    async def _take(self, key: str) -> Process:
        """A key's further calls leave one worker idle, and with a backlog they run at a lower priority."""
        backlog = self._calls[key] > self._caps.lane_width
        warm = self._take_idle(self._calls[key] > 1, backlog)
        process = warm or await self._start_worker()
        if backlog:
            self._lower_priority(process)
        if len(self._exits) == 1 and not self._spare and key not in ("", ANONYMOUS):
            self._spare = asyncio.create_task(self._start_spare())
        if not warm:  # or its start would count as the call's time, and a cheap call would pass for slow
            await self._exchange(process, _PING)
        return process

    def _take_idle(self, leave: int, lowered: bool) -> Process | None:
        while len(self._idle) > leave:
            # Of the right priority, the latest, so that spare workers go idle and end.
            process = max(reversed(self._idle), key=lambda each: (each in self._lowered) == lowered)
            self._idle.pop(process).cancel()
            if process.returncode is None:
                return process
        return None

    async def _start_spare(self) -> None:
        """So that one key's first slow call does not leave the others to wait for a start."""
        try:
            with suppress(SandboxExceeded):
                await self._call(await self._start_worker(), _PING)
        finally:
            self._spare = None

    def _lower_priority(self, process: Process) -> None:
        """It cannot be raised again, so the last worker that has its own keeps it."""
        if any(each is not process and each not in self._lowered for each in self._exits):
            self._lowered.add(process)
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICER)

    async def _start_worker(self) -> Process:
        if self._closed:
            raise SandboxExceeded("was stopped by a shutdown", transient=True)
        caps = (os.getpid(), self._caps.memory_bytes, self._caps.cpu_seconds)
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", worker.__name__, *map(str, caps)),
                stdin=PIPE,
                stdout=PIPE,
                env=child_environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C starts a drain, which still needs its checks. A session of its own would undo the
                # worker's lower priority, since Linux first divides the processor between sessions.
                preexec_fn=os.setpgrp,
            )
        except OSError as error:
            raise _WorkerLost(f"could not start: {error.strerror}") from None
        self._exits[process] = asyncio.create_task(process.wait())
        self._exits[process].add_done_callback(lambda _: self._exits.pop(process))
        return process

    async def _call(self, process: Process, request: bytes) -> _Outcome:
        reply = await self._exchange(process, request)
        reap_after = 0 if self._closed else self._caps.idle_seconds
        self._idle[process] = asyncio.get_running_loop().call_later(reap_after, self._retire, process)
        return cast(_Outcome, pickle.loads(reply))

    async def _exchange(self, process: Process, request: bytes) -> bytes:
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(self._caps.wall_seconds):
                if not process.stdin.is_closing():  # else it has died, as the read will show
                    process.stdin.write(request)
                (length,) = worker.HEADER.unpack(await process.stdout.readexactly(worker.HEADER.size))
                return await process.stdout.readexactly(length)
        except asyncio.IncompleteReadError:
            raise self._cause_of_death(await process.wait()) from None
        except TimeoutError:
            self._retire(process)
            raise SandboxExceeded(f"took over {self._caps.wall_seconds:g} s", transient=True) from None
        except BaseException:
            self._retire(process)
            raise

    def _retire(self, process: Process) -> None:
        if reaper := self._idle.pop(process, None):
            reaper.cancel()
        with suppress(ProcessLookupError):
            process.kill()

    def _cause_of_death(self, status: int) -> SandboxExceeded:
        if status == -signal.SIGPROF:
            return SandboxExceeded(f"took over {self._caps.cpu_seconds:g} s of CPU time")
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE):
            return SandboxExceeded(f"crashed with {signal.Signals(-status).name}")
        return _WorkerLost(f"was ended with status {status}")
