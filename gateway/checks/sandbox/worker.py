"""The sandbox's child process: runs pickled calls from stdin, one at a time, under caps."""

import ctypes
import gc
import os
import pickle
import resource
import signal
import struct
import sys
import traceback
from contextlib import suppress
from typing import Any

from gateway.checks import schema
from gateway.checks.gbnf import samples
from gateway.core.errors import GatewayError

HEADER = struct.Struct("!Q")  # the length of the pickle that follows
_PR_SET_PDEATHSIG = 1


def frame(value: object) -> bytes:
    payload = pickle.dumps(value)
    return HEADER.pack(len(payload)) + payload


def main(parent: int, memory_bytes: int, cpu_seconds: float) -> None:
    _confine(parent, memory_bytes)
    gc.disable()  # a large check makes millions of small objects, and needs those in cycles to its end
    _warm_up()
    replies = os.fdopen(os.dup(1), "wb")
    # Native code prints freely: libllama echoes each grammar that it rejects.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    while header := sys.stdin.buffer.read(HEADER.size):
        # Nothing handles SIGPROF, so it ends the process even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        reply = _answer(sys.stdin.buffer.read(*HEADER.unpack(header)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(reply)
        replies.flush()
        gc.collect(0)  # all that the call has made, while nobody waits


def _confine(parent: int, memory_bytes: int) -> None:
    if sys.platform == "linux":  # elsewhere an orphan ends at its CPU cap, or at the end of its input
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower cap is already in force
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _warm_up() -> None:
    """The call that needs a new worker pays for what each kind of check loads, and not another key's."""
    samples.match_samples('root ::= "a"', ["a"])
    schema.prepare(b'{"type": "null"}', False)


def _answer(request: bytes) -> bytes:
    outcome: tuple[Any, Exception | None]
    try:
        function, args = pickle.loads(request)
        return frame((function(*args), None))
    except GatewayError as error:
        outcome = None, error
    except (MemoryError, RecursionError) as error:
        outcome = None, type(error)()
    except Exception:  # a bug, whose exception may not survive pickling
        outcome = None, RuntimeError(f"A sandboxed call failed:\n{traceback.format_exc()}")
    return frame(outcome)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
