"""Runs a download, an install or a conversion in a worker process, away from the gateway's memory."""

import asyncio
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

from gateway.core.model import OnProgress, Progress
from gateway.core.types import Json
from gateway.library.disk import discard
from gateway.library.failure import unavailable


async def run_job(
    name: str, arguments: Json, *, scratch: Path, lock: int, on_progress: OnProgress | None
) -> str:
    """Run one of the worker's jobs in an empty `scratch` folder, which `lock` must guard, for its result."""
    await asyncio.to_thread(discard, scratch)
    scratch.mkdir(parents=True)
    try:
        return await _run_worker([name, str(scratch), json.dumps(arguments)], scratch, lock, on_progress)
    finally:
        await _to_the_end(asyncio.create_task(asyncio.to_thread(discard, scratch)))


async def ask(name: str, arguments: Json) -> str:
    """Run a job that leaves nothing behind, and so needs no cache that can be written."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as lock:
        return await _run_worker([name, scratch, json.dumps(arguments)], Path(scratch), lock.fileno(), None)


async def _run_worker(arguments: list[str], scratch: Path, lock: int, on_progress: OnProgress | None) -> str:
    # -P: a stray numpy.py in the working directory must not be imported.
    command = [sys.executable, "-P", "-m", "gateway.library.worker", *arguments]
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
                    raise unavailable(event["error"])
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
                f"The {arguments[0]} worker ended with status {worker.returncode} "
                f"({last_words or 'no message'}). Check free memory and disk space, and try again."
            )
    return result


async def _to_the_end(task: asyncio.Task[None]) -> None:
    """Outwait a cancellation: a clean-up that outlived the lock would delete the next job's files."""
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
