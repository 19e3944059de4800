"""One llama-server process: start, wait, kill. It cannot outlive the gateway."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from gateway.core.errors import Code, GatewayError

MAX_SOCKET_PATH = 100  # sun_path holds 104 bytes on macOS and 108 on Linux
ANSWER_SECONDS = 120  # Metal compiles its shaders at an engine's first start
LOG_LINES = 2000
LOG_LINE_BYTES = 1000
# The guard leads the process group and reads a pipe that only the gateway holds open. However the gateway
# ends, the read returns, and the guard kills the group, grandchildren included.
_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


def child_environment(own: Iterable[tuple[str, str]] = ()) -> dict[str, str]:
    """llama-server reads flags from LLAMA_ARG_*, and no reader of requests has a use for our secrets."""
    hidden = ("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_GATEWAY_", "HF_TOKEN", "OTEL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return kept | {"XDG_CONFIG_HOME": os.devnull} | dict(own)  # or it would read the user's config.ini


class Process:
    def __init__(
        self, command: Sequence[str], folder: Path, environment: Mapping[str, str], saves: bool = False
    ) -> None:
        """Starts `command` on a socket in a new private folder. Raises OSError if it cannot be run.

        If it `saves`, that is also the folder for its slots.
        """
        short = len(os.fsencode(tempfile.gettempdir())) < MAX_SOCKET_PATH - 40
        parent = Path(tempfile.gettempdir() if short else "/tmp")
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner may have removed it
        private = tempfile.mkdtemp(prefix="llama-gateway-", dir=parent)
        self.socket = Path(private, "backend.sock")
        self.log: deque[str] = deque(maxlen=LOG_LINES)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", private],
            stdin=subprocess.PIPE,
            env=environment,
            process_group=0,
        )
        try:
            self._server = subprocess.Popen(
                [*command, *["--slot-save-path", private] * saves, "--host", str(self.socket)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=environment,
                process_group=self._guard.pid,
                restore_signals=False,  # so a save past a limit on file sizes fails, and does not kill it
            )
        except OSError:
            self._guard.communicate()
            raise
        self.pid = self._server.pid
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = loop.create_future()
        # Threads, because uvloop cannot start a child in another's process group.
        threading.Thread(target=self._watch, args=(loop,), daemon=True).start()

    def kill(self) -> None:
        """SIGKILL at once: it has nothing to save, and a hung one ignores SIGTERM."""
        self._server.kill()

    @property
    def frozen(self) -> bool:
        """Whether someone has stopped it with a signal."""
        return any(status == psutil.STATUS_STOPPED for status, _ in self._family())

    @property
    def resident_bytes(self) -> int:
        return sum(resident for _, resident in self._family())

    def _family(self) -> list[tuple[str, int]]:
        """Status and resident size of the process and its children, in case it is a wrapper script."""
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(self.pid)
            return [(each.status(), each.memory_info().rss) for each in (parent, *parent.children(True))]
        return []

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        reader = threading.Thread(target=self._read_log, daemon=True)
        reader.start()
        status = self._server.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)  # not yet reaped, so the id is still ours
        self._guard.communicate()
        shutil.rmtree(self.socket.parent, ignore_errors=True)
        reader.join(1)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.exited.set_result, status)

    def _read_log(self) -> None:
        assert self._server.stdout is not None
        with self._server.stdout as pipe:
            while line := pipe.readline(LOG_LINE_BYTES):
                self.log.append(line.decode(errors="replace").rstrip())


class ProcessMeter:
    """Samples a process's busiest thread's CPU seconds, and its bytes read and written, since the last call.

    Children count, in case it is a wrapper script. What the system does not tell counts as nothing.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._moved = pid, 0
        self._threads: dict[tuple[int, int], float] = {}

    def __call__(self) -> tuple[float, int]:
        threads, moved = {}, 0
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no `io_counters`
            parent = psutil.Process(self._pid)
            family = parent, *parent.children(True)
            threads = {(one.pid, t.id): t.user_time + t.system_time for one in family for t in one.threads()}
            moved = sum(io.read_chars + io.write_chars for io in (one.io_counters() for one in family))
        ran = max((seconds - self._threads.get(key, 0) for key, seconds in threads.items()), default=0)
        self._threads, self._moved, before = threads, moved, self._moved
        return ran, moved - before


async def output_of(
    command: Sequence[object],
    env: Iterable[tuple[str, str]],
    folder: Path | None = None,
    errors: bool = False,
) -> str:
    """What a short-lived program prints, with `errors` on stderr too. Its failure shows as a lack of that."""
    try:
        child = await asyncio.create_subprocess_exec(
            *map(str, command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if errors else subprocess.DEVNULL,
            env=child_environment(env),
            cwd=folder,
        )
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                printed, _ = await child.communicate()
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
                await child.wait()
    except OSError as error:
        reason = error.strerror or f"no answer within {ANSWER_SECONDS} s"
        raise GatewayError(Code.MODEL_UNAVAILABLE, f"cannot run {command[0]}: {reason}") from None
    return printed.decode(errors="replace")
