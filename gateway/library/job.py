"""Runs a download, an install or a conversion in a worker process, away from the gateway's memory."""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from gateway.core.errors import Code, GatewayError
from gateway.core.model import OnProgress, Progress
from gateway.core.types import Json
from gateway.library.disk import discard
from gateway.library.failure import unavailable
from gateway.library.lock import locked


class Worker(NamedTuple):
    """Runs jobs in an empty `scratch` folder, which `lock` guards."""

    lock: int
    scratch: Path
    on_progress: OnProgress | None

    async def run(self, job: str, /, **arguments: object) -> str:
        """`job` is `module:function` within this package. Paths reach it as text. Returns its result."""
        await asyncio.to_thread(discard, self.scratch)
        self.scratch.mkdir(parents=True)
        try:
            return await _run(job, arguments, *self)
        finally:
            await _to_the_end(asyncio.create_task(asyncio.to_thread(discard, self.scratch)))


@asynccontextmanager
async def worker_in(lock: Path, scratch: Path, on_progress: OnProgress | None) -> AsyncIterator[Worker]:
    async with locked(lock) as descriptor:
        yield Worker(descriptor, scratch, on_progress)


async def ask(job: str, /, **arguments: object) -> str:
    """Runs a job that leaves nothing behind, and so needs no cache that can be written."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as lock:
        return await _run(job, arguments, lock.fileno(), Path(scratch), None)


async def _run(job: str, arguments: Json, lock: int, scratch: Path, on_progress: OnProgress | None) -> str:
    # -P: a stray numpy.py in the working directory must not be imported.
    command = [sys.executable, "-P", "-m", "gateway.library.worker", job, str(scratch)]
    command.append(json.dumps(arguments, default=str))
    result = ""
    with tempfile.TemporaryFile(dir=scratch) as log:
        # The worker leaves when its stdin closes, which even SIGKILL brings about. It shares the lock,
        # so that no successor starts before it has left.
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=log, pass_fds=[lock], start_new_session=True
        )
        assert worker.stdout is not None
        try:
            async for line in worker.stdout:
                event = json.loads(line)
                if "error" in event:
                    raise GatewayError(Code(event["code"]), event["error"])
                if "result" in event:
                    result = event["result"]
                elif on_progress:
                    on_progress(Progress(**event))
            await worker.wait()
        finally:
            if worker.returncode is None:
                with suppress(ProcessLookupError):
                    worker.kill()
                await worker.communicate()
        if worker.returncode:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2][-500:]
            raise unavailable(
                f"The {job.partition(':')[2]} worker ended with status {worker.returncode} "
                f"({last_words or 'no message'}). Check free memory and disk space, and try again."
            )
    return result


async def _to_the_end(task: asyncio.Task[None]) -> None:
    """Outwait a cancellation: a clean-up that outlived the lock would delete the next job's files."""
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
